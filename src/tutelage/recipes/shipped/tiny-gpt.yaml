# A small GPT from nothing to chat: a tokenizer and weights from a corpus, then instructions, then a file for llama.cpp.
#   tutelage run tiny-gpt --set corpus=FOLDER --set instructions=FILE
#   tutelage chat tiny-gpt
settings:
  corpus: null  # a folder with train, valid and test text
  instructions: null  # in any shape that sft understands
  layers: 4
  width: 256
  heads: 4
  context: 256
  vocab_size: 8192
  steps: null  # of each training; by default they follow from the data
  name: tiny-gpt

steps:
  pretrained:
    do: pretrain
    model:
      model_type: gpt2
      n_layer: ${layers}
      n_embd: ${width}
      n_head: ${heads}
      n_positions: ${context}
    data: ${corpus}
    vocab_size: ${vocab_size}
    max_steps: ${steps}
  perplexity:
    do: benchmark
    model: pretrained
    task: perplexity
    data: ${corpus}
  taught:
    do: sft
    model: pretrained
    data: ${instructions}
    algo: full_param
    template_type: chatml
    max_steps: ${steps}
  kept:
    do: save
    model: taught
    name: ${name}
  gguf:
    do: export
    model: taught
    path: ${name}.gguf
    format: gguf
  page:
    do: report
    of: [pretrained, taught]
