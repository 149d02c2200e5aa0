"""The names of Parley's own metrics, which those of an environment must not overwrite."""

import re

RESERVED_METRIC = re.compile(
    r"(agent_|training_)?steps|messages.*|message_(rate|bits)|peak_messages|bits_per_episode|episodes|about"
    r"|controls|ci95|version|format|checksums?|paired_test|foresight|bytes_per_step|action_error|groups"
    r"|muted|always|random|swapped|recommended_point|sender_roles|team_checksums|gate|export_options"
)
# An `Env` may replace the returns on purpose, but a key of `info` is not written for Parley.
RESERVED_INFO_KEY = re.compile(
    RESERVED_METRIC.pattern
    + r"|(team_)?return|env_steps|round|iteration|entropy_share|(baseline|critic)_error"
    + r"|(action|baseline|critic|prediction|initiator|model)_loss"
)
