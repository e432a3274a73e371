# GlobalOpinionQA, each country a user, with RPM-style reasoning, its ablations and its baselines, for a GPU.
data:
  opinions: {format: global_opinion_qa, min_share: 0.8, note: "A country's answer is one that 80% of its people gave."}
models:
  qwen3-4b: {kind: assistant, model: &model Qwen/Qwen3-4B-Instruct-2507, reasoning: true, max_tokens: &room 32768}
  longest: {kind: length}
contexts:
  [reasoning, "other_user:reasoning", none, retrieved, "other_user:retrieved", summary, "other_user:summary", factors, examples]
context_options:
  reasoning: &reasoning {kind: reasoning, model: *model, max_tokens: *room, embeddings: facebook/contriever}
  factors: {<<: *reasoning, up_to: factors}
  examples: {<<: *reasoning, up_to: examples}
  retrieved: {k: 3, embeddings: facebook/contriever}
  summary: {model: *model, max_tokens: *room}
output: runs/global-opinion-qa
