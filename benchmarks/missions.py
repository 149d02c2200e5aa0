"""Whether the trained team of `minigrid_go_to_door` reads its mission: it runs with its own, then with another's."""

import gymnasium

from pipeline import load_team

EPISODES = 1000


def measure_success(shuffled: bool) -> float:
    team, env, success_count = load_team("data/teams/silent"), gymnasium.make("minigrid:MiniGrid-GoToDoor-5x5-v0"), 0
    for episode in range(EPISODES):
        mission = env.reset(seed=episode + shuffled)[0]["mission"]
        observation, ended = env.reset(seed=episode)[0], False
        team.reset()
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(team.act(observation | {"mission": mission}))
            ended = terminated or truncated
        success_count += float(reward) > 0
    return success_count / EPISODES


if __name__ == "__main__":
    print(f"own missions: {measure_success(False):.1%}, the next episode's: {measure_success(True):.1%}")
