# The teams of navigation_50, evaluated with twice the agents. DVC restores their training from its cache.
extends: navigation_50
evaluate:
  env_options: {agents: 100}
