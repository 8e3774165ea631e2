from llmb_run.contract.model.config_file import HASH_PARAM as HASH_PARAM
