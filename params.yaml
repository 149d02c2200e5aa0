# Edit this file and run `dvc repro`, or start again from `parley preset NAME`.

# The task.
env:
  id: predator_prey       # a built-in task, logs, or your own package.module:factory
  options:                # keyword arguments of the task or the factory
    size: 10
    agents: 5
    vision: 1
    max_steps: 40
  score: null             # the metric that ranks teams: return, steps, or a number in info; null: the task's own, or return
  score_direction: null   # maximize or minimize; null: the task's own direction for its score, and otherwise maximize
  source: data/none       # a data file or directory that the environment reads; your modules are tracked automatically
  max_steps: null         # step limit of an episode; null: until the environment ends it
  state: true             # whether the critic reads the environment's global state, if it has one
  fields: {}              # overrides a field's encoder: vector, category, grid, image or text

# The radio, and how a receiver aggregates messages.
channel:
  message_bits: 32        # payload of a message; null: float32 numbers
  delay_steps: 0          # steps until a message arrives: a number, or [min, max]
  drop: 0.0               # probability that a receiver misses a message
  max_senders: null       # senders in one step, within range of each other; null: no limit
  range: null             # distance that a message travels; null: as far as the environment allows
  protocol: broadcast     # broadcast: one way, to all in range; groups: ATOC's exchange within a step
  kind: attention         # how messages are aggregated: attention, mean, lstm, feed_forward or relay
  layers: [16]            # layer sizes of lstm and feed_forward
  initial_state: zeros    # the lstm's state at the start of each group: zeros or random
  message_size: null      # with message_bits: null, the numbers in a message; null: the whole thought

# The rounds. start: scratch, an earlier round, or a team's directory. gate: never, always, random or learned.
# steps: environment steps; null: as many as any communicating team has in all its rounds.
# budget: messages per agent and step, or auto: the lowest rate that keeps the score.
# env_options: overrides of env.options. logs: your Parquet or CSV files, in place of collected episodes.
rounds:
  silent: {start: scratch, gate: never, steps: null, budget: 0.0, env_options: {}, logs: data/none}
  open: {start: scratch, gate: random, steps: 600000, budget: 0.7, env_options: {}, logs: data/none}
  gated: {start: open, gate: learned, steps: 600000, budget: auto, env_options: {}, logs: data/none}

# The run.
seed: 0                   # on the CPU, the same seed gives the same results
device: auto              # auto (a GPU where there is one), cpu, cuda or cuda:N
engine: local             # where training steps are collected: local, processes or ray
workers: null             # processes that train or step environments; null: 2 for a tensor environment, and otherwise one for each core

# The network that all agents share. From here on, the defaults are meant for every task.
team:
  width: 64               # size of the hidden layers
  memory: true            # false: no hidden state is carried from one step to the next
  core: min_gru           # min_gru: two linear memories, trained in parallel over time; gru: one memory, after the channel
  critic: central         # central: reads all agents, and the state if there is one; local: one agent, as in IPPO

# ATOC's groups, with channel.protocol: groups.
groups:
  bandwidth: 4            # maximum number of collaborators of an initiator
  hold: 1                 # steps for which a group persists
  schedule: parallel      # sequential: a group reads the outputs of earlier groups; parallel: all read the same messages

# Rollouts in a learned environment model, as an input to the agent.
imagination:
  model: none             # none, learned, or copy: a control that predicts no change
  depth: 3                # steps in each imagined rollout
  width: 128              # size of the model's hidden layers
  code_size: 16           # size of an encoded rollout

# The network that decides when to send.
initiator:
  gain: regret            # regret: the divergence from an always-sending teacher that a message prevents; value: the critic's ΔQ
  rule: threshold         # threshold: send the highest gains, within the budget; sampled: ATOC's rule, which has no budget

collect:
  episodes: null          # episodes stored as Parquet at the start of a round; null: enough for one batch

# How rewards become advantages.
advantages:
  baseline: critic        # what is subtracted from the return: critic, state_mean or none
  estimator: gae          # how returns are estimated: monte_carlo, gae, or vtrace for rollouts of another policy
  gamma: 0.95             # discount factor
  trace_decay: 0.7        # lambda of gae and vtrace
  max_ratio: 1.0          # upper bound of vtrace's importance ratios
  epsilon: 0.01           # width of the cells in which state_mean treats observations as equal
  reward: step            # step: every reward counts; episode: only an agent's last one
  credit: mixed           # individual: an agent's own reward; team: the mean over live agents; mixed: half of each

# The weight updates.
train:
  loss: ppo               # the policy's loss: ppo, policy_gradient or imitation
  optimizer: muon         # muon (for the hidden matrices, with Adam for the rest), adam or rmsprop
  lr: 0.01                # initial learning rate of a round; it decays to zero
  adapt: 0.6              # factor on lr and entropy in a round that starts from a trained team
  num_envs: null          # environments that step in parallel; null: 128, fewer for large teams, images or short rounds, more on a GPU
  segment_length: 20      # steps of each environment in a batch
  passes: null            # passes over the stored rollouts; null: one, or for logs enough for 100 batches
  epochs: 1               # passes over each batch
  minibatches: 4          # gradient steps in each epoch
  clip: 0.2               # ppo's limit on the change of an action's probability
  temperature: 1.0        # imitation weights an action by exp(advantage / temperature)
  entropy: 0.03           # minimum weight of the entropy bonus; it decays with lr
  entropy_floor: 0.9      # share of the maximum entropy that a new team keeps; it decays with lr
  prediction: 1.0         # weight of the self-supervised losses: future observations, teammates' observations and reward
  max_grad_norm: 1.0      # gradients are clipped to this norm
  precision: auto         # of an update: float32, bfloat16 where the hardware has it, or auto: bfloat16 where that is also faster
  rmsprop:
    decay: 0.99           # share of the mean squared gradient that each step keeps
    momentum: 0.0         # share of the previous step that is added to the next
    epsilon: 1e-05        # added to the root of the mean squared gradient
  model:
    lr: 0.003             # learning rate of imagination's environment model
    first_steps: 600      # its gradient steps on the stored rollouts
    steps: 8              # its gradient steps on each later batch
  early_stop:
    patience: null        # iterations without improvement after which a round ends; null: no early stopping
    watch: return         # the metric that must improve: return, action_error, baseline_error or critic_error
    min_delta: 0.0        # smallest change that counts as an improvement

evaluate:
  episodes: null          # unseen episodes for the team and each control; null: 2000, or fewer for long, large or slow tasks
  greedy: auto            # true: the likeliest action; false: a sampled one; auto: whichever scores better on validation episodes
  env_options: {}         # overrides env.options, for example with more agents
  drop: null              # probability that a receiver misses a message; null: channel.drop
