"""Kubeflow Trainer v2, driven through kubectl or oc."""
