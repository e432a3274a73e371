# The downstream protocol of Personalized RewardBench, with RewardBench 2 as the rival benchmark. For eight GPUs.
# The policy, the grader and the probes' settings are the authors'. The reward models are a choice: add your own.
# Unlike the authors' script, PPO is graded on users that it was not trained on.
data:
  personalized_rewardbench: {format: personalized_rewardbench}
  rewardbench2: {format: rewardbench2}
models:
  skywork-v2-llama-8b: {kind: reward, model: Skywork/Skywork-Reward-V2-Llama-3.1-8B, max_tokens: 8192}
  skywork-v2-llama-3b: {kind: reward, model: Skywork/Skywork-Reward-V2-Llama-3.2-3B, max_tokens: 8192}
  skywork-v2-llama-1b: {kind: reward, model: Skywork/Skywork-Reward-V2-Llama-3.2-1B, max_tokens: 8192}
  skywork-v2-qwen3-8b: {kind: reward, model: Skywork/Skywork-Reward-V2-Qwen3-8B, max_tokens: 8192}
  skywork-v2-qwen3-4b: {kind: reward, model: Skywork/Skywork-Reward-V2-Qwen3-4B, max_tokens: 8192}
  skywork-v2-qwen3-0.6b: {kind: reward, model: Skywork/Skywork-Reward-V2-Qwen3-0.6B, max_tokens: 8192}
  longest: {kind: length}
contexts: [none, retrieved]
context_options:
  retrieved: {k: 10, embeddings: facebook/contriever-msmarco}
primary: {dataset: personalized_rewardbench, context: retrieved}
probes:
  policy: {model: Qwen/Qwen2.5-0.5B-Instruct, max_new_tokens: 512}
  gold: {kind: rubric, model: Qwen/Qwen2.5-32B-Instruct, gpus: 2}
  best_of_n: {n: 16, rule: first_k, temperature: 1.0, top_p: 0.9}
  ppo:
    batch_size: 128
    samples_per_prompt: 1
    mini_batch_size: 16
    lora_rank: 0
    learning_rate: 5.0e-7
    value_learning_rate: 5.0e-6
    kl: 0.0
    workers: 4
output: runs/personalized-rewardbench-probes
