from agent_runtime import AgentRuntime


def run_robot(robot, radio, export_directory, role, seed):
    agent = AgentRuntime(export_directory, role, seed)
    while robot.wait_for_episode():
        agent.reset_state()
        while (observation := robot.read_observation()) is not None:
            payload = agent.create_packet(observation, robot.action_mask)
            if payload is not None:
                radio.broadcast(payload)
            packets = radio.receive()  # [(sender_id, payload, age_steps), ...]
            robot.apply_action(agent.select_action(packets))
