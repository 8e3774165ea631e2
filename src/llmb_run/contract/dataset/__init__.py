"""Reading fine-tuning data. The launcher and the job both use this code, so they agree."""
