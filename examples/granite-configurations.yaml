# Every combination of adapter, strategy and precision that is known to train Granite stably.
#   llmb-run submit -f granite-configurations.yaml
finetune_granite_2b:
  scales: [2]
  tasks:
    - dtypes: [bf16, fp16]
      overrides: {params: {adapter: qlora, strategy: fsdp}}
    - dtypes: [bf16, fp16]
      overrides: {params: {adapter: qlora, strategy: fsdp2}}
    - dtypes: [bf16, fp16]
      overrides: {params: {adapter: qlora, strategy: ddp}}

    # FP8 adapters, with the rest in fp32 and a batch of 2.
    - dtypes: [fp8]
      overrides: {params: {adapter: qlora, strategy: fsdp}}
    - dtypes: [fp8]
      overrides: {params: {adapter: qlora, strategy: ddp}}
    - dtypes: [fp8]
      overrides: {params: {adapter: lora, strategy: fsdp}}
    - dtypes: [fp8]
      overrides: {params: {adapter: lora, strategy: ddp}}

    # FP8 adapters under AMP, which is stable only with LoRA and FSDP.
    - dtypes: [fp8]
      overrides: {params: {adapter: lora, strategy: fsdp, amp_precision_mode: bf16}}
    - dtypes: [fp8]
      overrides: {params: {adapter: lora, strategy: fsdp, amp_precision_mode: fp16}}
