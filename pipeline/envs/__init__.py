"""The batched environment contract, its adapters, and the `VectorEnv` that training uses."""
