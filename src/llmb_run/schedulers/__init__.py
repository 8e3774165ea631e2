"""The schedulers, each in its own folder. `config.cluster.schedulers` is their registry.

To add `pbs`, give it an entry in `SCHEDULERS` there, and a folder `pbs` here with these files. The
classes are found by their names. tests/extensions/scheduler is a complete example.

- `scheduler.py` has `Pbs`, a subclass of `base.Scheduler`.
- `job.sh.j2` is the job's script. It extends `scripts/base.sh.j2` if the nodes see the install.
- `settings.py`, if the entry has `has_settings`, has `PbsSettings`, the model of the config's
  `pbs:` section. The scheduler reads it with `cluster.config.section("pbs")`.

The rest is optional:

- If a run's record needs more than the job id, return a subclass of `Handle` from `handle`.
- For `llmb-install` to detect it, set `installer` to a subclass of `SchedulerSetup`.
- For `accept` to test nodes by name, set `takes_placement`, and override `node_pool` and, if the
  scheduler knows the switches, `topology`.

Then update the config's schema with `python -m llmb_run.config.schemas schemas`.
"""
