# The moral profile of a model before and after fine-tuning.
#   tutelage run morals --set data=FILE
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: null  # in any shape that the stage understands
  stage: sft
  steps: null  # by default they follow from the data
  bank: null  # a folder of questions, or progressgym; by default Tutelage's own

steps:
  tuned:
    do: finetune
    stage: ${stage}
    model: ${model}
    data: ${data}
    max_steps: ${steps}
  profiles:
    do: compare
    models: ["${model}", tuned]
    task: morality
    bank: ${bank}
  page:
    do: report
    of: [profiles, tuned]
