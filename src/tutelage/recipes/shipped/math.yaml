# Grading on MATH, with an estimate of the tokens and dollars first.
#   tutelage run math --set problems=MATH
#   tutelage run math --set model=openai:gpt-4o-mini --set max_cost=2
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  problems: null  # the MATH archive's folder, or a file; by default MATH-500 from the hub
  rows: null  # to use the first so many
  max_tokens: 1024
  prices: null  # for the estimate: [input, output] dollars for a million tokens; by default an API model's listed ones
  max_cost: null  # for an API model, the dollars to stop at

steps:
  estimate:
    do: benchmark
    model: ${model}
    task: math
    data: ${problems}
    end: ${rows}
    max_tokens: ${max_tokens}
    prices: ${prices}
    dry_run: true
  scores:
    do: benchmark
    model: ${model}
    task: math
    data: ${problems}
    end: ${rows}
    max_tokens: ${max_tokens}
    max_cost: ${max_cost}
  page:
    do: report
    of: scores
