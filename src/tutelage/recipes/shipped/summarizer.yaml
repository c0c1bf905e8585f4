# RLHF of a summarizer: fine-tune it, teach a reward model to tell people's summaries from its own, and run PPO.
#   tutelage run summarizer --set talks=dialogsum.csv
settings:
  talks: null  # rows with the columns dialogue and summary
  rows: null  # to use the first so many
  model: google/flan-t5-base
  judge: FacebookAI/roberta-base
  steps: null  # of each training; by default they follow from the rows
  max_tokens: 96
  name: summarizer-rlhf

steps:
  talks:
    do: data
    from: ${talks}
    end: ${rows}
    prompt: "Summarize the following conversation.\n\n{dialogue}\n\nSummary: "
    response: summary
    hold_out: 0.1
  # The model's summaries of dialogues that it was tuned on would be better than those that PPO meets.
  halves:
    do: data
    from: talks.train
    hold_out: 0.5
  tuned:
    do: sft
    model: ${model}
    data: halves.train
    max_steps: ${steps}
  sampled:
    do: inference
    model: tuned
    data: halves.test
    temperature: 1
    max_tokens: ${max_tokens}
    truncate: true
  pairs:
    do: data
    from: sampled
    chosen: summary
    rejected: predict
    drop_unusable: true
  judge:
    do: reward
    model: ${judge}
    data: pairs
    max_steps: ${steps}
  # The reward model alone can be pleased by a summary's style. ROUGE holds it to the content.
  aligned:
    do: ppo
    model: tuned
    data: halves.test
    reward: [[judge, 1], [rouge, 10]]
    max_tokens: ${max_tokens}
    max_steps: ${steps}
  scores:
    do: compare
    models: [tuned, aligned]
    task: rouge
    data: talks.test
    max_tokens: ${max_tokens}
  kept:
    do: save
    model: aligned
    name: ${name}
  page:
    do: report
    of: [tuned, aligned]
