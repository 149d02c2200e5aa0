"""`python -m tests.trace_stage "STAGE [ROUND]"...` runs each stage, and prints the params and modules that it used."""

import json
import multiprocessing
import sys

import torch._dynamo  # noqa: F401 - imported once, before the forks

from pipeline.cli import main
from pipeline.config import loading
from pipeline.config.schema import Section

prefixes, accessed_keys = {}, {}
load_params = loading.load_params


def register_section(section, prefix):
    prefixes[id(section)] = prefix
    for key, value in section:
        if isinstance(value, Section):
            register_section(value, f"{prefix}{key}.")
    for name, round_ in dict(section).get("rounds", {}).items():
        register_section(round_, f"rounds.{name}.")


def load_traced_params():
    register_section(params := load_params(), "")
    return params


def record_access(section, key):
    value = object.__getattribute__(section, key)
    if id(section) in prefixes and key in type(section).model_fields:
        accessed_keys[prefixes[id(section)] + key] = not isinstance(value, Section) and key != "rounds"
    return value


def trace_stage(command):
    loading.load_params, Section.__getattribute__ = load_traced_params, record_access
    main(command.split(), standalone_mode=False)
    files = [module.__file__ for name, module in sys.modules.items() if name.startswith("pipeline.")]
    return {"params": accessed_keys, "files": files, "packages": list({name.split(".")[0] for name in sys.modules})}


with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(pool.map(trace_stage, sys.argv[1:], chunksize=1)))
