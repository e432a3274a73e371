# Personalized RewardBench, for a GPU. It has one item per user, so read it by segment.
# The authors' score is the metric personalized_rewardbench, where a tie earns 0.
data:
  personalized_rewardbench: {format: personalized_rewardbench}
models:
  skywork-v2-llama-8b: {kind: reward, model: Skywork/Skywork-Reward-V2-Llama-3.1-8B, max_tokens: 8192}
  skywork-v2-qwen3-8b: {kind: reward, model: Skywork/Skywork-Reward-V2-Qwen3-8B, max_tokens: 8192}
  skywork-v2-qwen3-0.6b: {kind: reward, model: Skywork/Skywork-Reward-V2-Qwen3-0.6B, max_tokens: 8192}
  judge: {kind: judge, model: Qwen/Qwen2.5-7B-Instruct, both_orders: false, reasoning: true}
  longest: {kind: length}
contexts: [none, retrieved, "other_user:retrieved", planner, "other_user:planner"]
context_options:
  retrieved: {k: 10, embeddings: facebook/contriever-msmarco}
  planner: {k: 10, embeddings: facebook/contriever-msmarco, model: Qwen/Qwen2.5-7B-Instruct}
output: runs/personalized-rewardbench
