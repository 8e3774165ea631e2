"""The models and their layers: our decoder, and pretrained transformers models.

Some known speed-ups are left out on purpose:

- One matrix for query, key and value, or for gate and up, would change a checkpoint's keys. Joining
  them in each pass costs memory instead.
- Gathering weights in FP8 rounds them differently, which moves the tiny Llama's losses by 0.003.
- Gathering tensor parallelism's activations in FP8 cannot be tested on CPUs, as gloo has no FP8.
- Weighting an expert's output on its own rank would save a third of what the experts keep for the
  backward pass, but needs more all-to-alls.
"""
