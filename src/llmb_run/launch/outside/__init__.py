"""Outside recipes: Slurm scripts that learn their job from variables and bring their stack."""
