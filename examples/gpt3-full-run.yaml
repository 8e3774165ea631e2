# GPT-3 5B on 300 billion tokens. If it hits its time limit, continue with `llmb-run jobs resume ID`.
#   llmb-run submit -f gpt3-full-run.yaml --set dataset=/data/corpus_text_document
pretrain_gpt3_5b:
  dtypes: [bf16]
  scales: [512]
  tasks:
    - overrides:
        params:
          max_steps: 143051
          checkpoint_interval: 2000
          eval_interval: 143051
          eval_iters: 1000
          time_limit: 7-00:00:00
          stop_grace_s: 600
