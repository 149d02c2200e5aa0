# Each stage lists exactly the params and the source that it uses. `make sources` rewrites the source lists.
stages:
  validate:
    cmd: python -m pipeline validate
    always_changed: true # it finds the environment's modules, which DVC cannot
    deps:
      - params.yaml
    outs:
      - data/valid
      - data/modules.json
      - data/rounds

  initialize:
    cmd: python -m pipeline initialize
    params:
      - seed
      - device
      - env
      - team
      - groups
      - channel
      - imagination
      - train.num_envs
      - train.segment_length
      - train.minibatches
    deps:
      - data/valid
      - data/rounds/scratch.json
      - data/modules.json
      - ${env.source}
      - pipeline/__main__.py
      - pipeline/capacity.py
      - pipeline/cli.py
      - pipeline/communication
      - pipeline/config/loading.py
      - pipeline/config/messages.py
      - pipeline/config/schema.py
      - pipeline/config/upgrade.py
      - pipeline/envs
      - pipeline/errors.py
      - pipeline/estimators.py
      - pipeline/models
      - pipeline/params.py
      - pipeline/runtime.py
      - pipeline/stages/initialize.py
      - pipeline/storage
      - pipeline/tasks
      - pipeline/training/collector.py
      - pipeline/training/episodes.py
      - pipeline/training/footprint.py
      - pipeline/training/segment.py
      - pipeline/trees.py
    outs:
      - data/teams/scratch

  # A stage reads its round from DVC_STAGE, so the command needs no shell quoting.
  collect:
    foreach: ${rounds}
    do:
      cmd: python -m pipeline collect
      params:
        - seed
        - device
        - workers
        - env
        - collect
        - train.num_envs
        - train.segment_length
        - train.minibatches
        - rounds.${key}.start
        - rounds.${key}.gate
        - rounds.${key}.budget
        - rounds.${key}.env_options
        - rounds.${key}.logs
      deps:
        - data/teams/${item.start}
        - ${item.logs}
        - data/modules.json
        - ${env.source}
        - pipeline/__main__.py
        - pipeline/capacity.py
        - pipeline/cli.py
        - pipeline/communication
        - pipeline/config/loading.py
        - pipeline/config/messages.py
        - pipeline/config/schema.py
        - pipeline/config/upgrade.py
        - pipeline/envs
        - pipeline/errors.py
        - pipeline/estimators.py
        - pipeline/models
        - pipeline/params.py
        - pipeline/runtime.py
        - pipeline/stages/_common.py
        - pipeline/stages/collect.py
        - pipeline/storage
        - pipeline/tasks
        - pipeline/training/collector.py
        - pipeline/training/episodes.py
        - pipeline/training/segment.py
        - pipeline/training/unroll.py
        - pipeline/trees.py
      outs:
        - data/rollouts/${key}

  advantages:
    foreach: ${rounds}
    do:
      cmd: python -m pipeline advantages
      params:
        - device
        - advantages
        - rounds.${key}.start
      deps:
        - data/teams/${item.start}
        - data/rollouts/${key}
        - pipeline/__main__.py
        - pipeline/cli.py
        - pipeline/communication
        - pipeline/config/loading.py
        - pipeline/config/messages.py
        - pipeline/config/schema.py
        - pipeline/config/upgrade.py
        - pipeline/envs
        - pipeline/errors.py
        - pipeline/estimators.py
        - pipeline/models
        - pipeline/params.py
        - pipeline/runtime.py
        - pipeline/stages/_common.py
        - pipeline/stages/advantages.py
        - pipeline/storage
        - pipeline/training/advantages.py
        - pipeline/training/collector.py
        - pipeline/training/segment.py
        - pipeline/training/state_means.py
        - pipeline/training/unroll.py
        - pipeline/trees.py
      outs:
        - data/advantages/${key}

  train_channel:
    foreach: ${rounds}
    do:
      cmd: python -m pipeline train_channel
      params:
        - seed
        - device
        - engine
        - workers
        - env
        - collect
        - advantages
        - train
        - rounds.${key}
      deps:
        - data/teams/${item.start}
        - data/rollouts/${key}
        - data/advantages/${key}
        - data/rounds/${key}.json
        - data/modules.json
        - ${env.source}
        - pipeline/__main__.py
        - pipeline/capacity.py
        - pipeline/cli.py
        - pipeline/communication
        - pipeline/config/loading.py
        - pipeline/config/messages.py
        - pipeline/config/schema.py
        - pipeline/config/sources.py
        - pipeline/config/upgrade.py
        - pipeline/envs
        - pipeline/errors.py
        - pipeline/estimators.py
        - pipeline/models
        - pipeline/params.py
        - pipeline/runtime.py
        - pipeline/stages/_common.py
        - pipeline/stages/_training.py
        - pipeline/stages/train_channel.py
        - pipeline/storage
        - pipeline/tasks
        - pipeline/training
        - pipeline/trees.py
        - pipeline/workers
      outs:
        - data/channel/${key}

  train_initiator:
    foreach: ${rounds}
    do:
      cmd: python -m pipeline train_initiator
      params:
        - seed
        - device
        - engine
        - workers
        - env
        - collect
        - advantages
        - train
        - rounds.${key}
        - initiator
      deps:
        - data/channel/${key}
        - data/rollouts/${key}
        - data/advantages/${key}
        - data/rounds/${key}.json
        - data/modules.json
        - ${env.source}
        - pipeline/__main__.py
        - pipeline/capacity.py
        - pipeline/cli.py
        - pipeline/communication
        - pipeline/config/loading.py
        - pipeline/config/messages.py
        - pipeline/config/schema.py
        - pipeline/config/sources.py
        - pipeline/config/upgrade.py
        - pipeline/envs
        - pipeline/errors.py
        - pipeline/estimators.py
        - pipeline/models
        - pipeline/params.py
        - pipeline/runtime.py
        - pipeline/stages/_common.py
        - pipeline/stages/_initiator.py
        - pipeline/stages/_training.py
        - pipeline/stages/train_initiator.py
        - pipeline/storage
        - pipeline/tasks
        - pipeline/training
        - pipeline/trees.py
        - pipeline/workers
      outs:
        - data/teams/${key}

  evaluate:
    foreach: ${rounds}
    do:
      cmd: python -m pipeline evaluate
      params:
        - seed
        - device
        - workers
        - env
        - evaluate
        - rounds.${key}.logs
      deps:
        - data/teams/${key}
        - ${item.logs}
        - data/modules.json
        - ${env.source}
        - pipeline/__main__.py
        - pipeline/analysis/controls.py
        - pipeline/analysis/curve.py
        - pipeline/analysis/frames.py
        - pipeline/analysis/imagination.py
        - pipeline/analysis/messages.py
        - pipeline/analysis/probe.py
        - pipeline/analysis/replay.py
        - pipeline/analysis/results.py
        - pipeline/analysis/runner.py
        - pipeline/analysis/sampling.py
        - pipeline/analysis/statistics.py
        - pipeline/analysis/summaries.py
        - pipeline/cli.py
        - pipeline/communication
        - pipeline/config/loading.py
        - pipeline/config/messages.py
        - pipeline/config/schema.py
        - pipeline/config/upgrade.py
        - pipeline/envs
        - pipeline/errors.py
        - pipeline/estimators.py
        - pipeline/models
        - pipeline/params.py
        - pipeline/runtime.py
        - pipeline/stages/_common.py
        - pipeline/stages/evaluate.py
        - pipeline/storage
        - pipeline/tasks
        - pipeline/training/collector.py
        - pipeline/training/episodes.py
        - pipeline/training/segment.py
        - pipeline/training/unroll.py
        - pipeline/trees.py
      outs:
        - data/results/${key}/replay.json
        - data/results/${key}/metrics.json
        - data/results/${key}/messages.parquet
      metrics:
        - data/results/${key}/summary.json: {cache: false}
      plots:
        - data/results/${key}/learning.csv: {x: training_steps, y: return, title: "Learning, up to ${key}"}
        - data/results/${key}/curve.csv: {cache: false, template: pipeline/analysis/curve.vega.json, title: "Score against messages, ${key}"}

  robustness:
    cmd: python -m pipeline robustness
    params:
      - seed
      - device
      - workers
      - env
      - evaluate
      - rounds
    deps:
      - data/teams
      - data/results
      - data/modules.json
      - ${env.source}
      - pipeline/__main__.py
      - pipeline/analysis/replay.py
      - pipeline/analysis/results.py
      - pipeline/analysis/robustness.py
      - pipeline/analysis/runner.py
      - pipeline/analysis/sampling.py
      - pipeline/analysis/statistics.py
      - pipeline/analysis/summaries.py
      - pipeline/cli.py
      - pipeline/communication
      - pipeline/config/loading.py
      - pipeline/config/messages.py
      - pipeline/config/schema.py
      - pipeline/config/upgrade.py
      - pipeline/envs
      - pipeline/errors.py
      - pipeline/estimators.py
      - pipeline/models
      - pipeline/params.py
      - pipeline/runtime.py
      - pipeline/stages/_common.py
      - pipeline/stages/robustness.py
      - pipeline/storage
      - pipeline/tasks
      - pipeline/training/collector.py
      - pipeline/training/episodes.py
      - pipeline/training/segment.py
      - pipeline/training/unroll.py
      - pipeline/trees.py
    outs:
      - data/robustness

  report:
    cmd: python -m pipeline report
    params:
      - rounds
    deps:
      - data/results
      - data/robustness
      - pipeline/__main__.py
      - pipeline/analysis/animation.py
      - pipeline/analysis/answers.py
      - pipeline/analysis/charts.py
      - pipeline/analysis/report.py
      - pipeline/analysis/results.py
      - pipeline/analysis/templates
      - pipeline/analysis/verdicts.py
      - pipeline/cli.py
      - pipeline/config/loading.py
      - pipeline/config/messages.py
      - pipeline/config/schema.py
      - pipeline/config/upgrade.py
      - pipeline/errors.py
      - pipeline/params.py
      - pipeline/stages/report.py
      - pipeline/storage/layout.py
    outs:
      - data/report
