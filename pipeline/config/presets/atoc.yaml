# ATOC's architecture (Jiang and Lu, 2018) on the default task: groups that last 15 steps and run in sequence, a
# bidirectional LSTM on whole thoughts, no memory, a local critic, and a classifier of ΔQ that is sampled.
extends: quick
channel: {protocol: groups, kind: lstm, layers: [32], message_bits: null}
groups: {bandwidth: 3, hold: 15, schedule: sequential}
team: {memory: false, critic: local}
initiator: {gain: value, rule: sampled}
