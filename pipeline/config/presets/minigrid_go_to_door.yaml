# The mission names the door. Requires the minigrid extra.
extends: minigrid_door_key
env:
  options: {id: "minigrid:MiniGrid-GoToDoor-5x5-v0"}
