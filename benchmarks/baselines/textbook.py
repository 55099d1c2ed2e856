"""The textbook recipe in PyTorch and Gymnasium. Prints its speed as JSON."""

import json
import sys
import time

import gymnasium
import psutil
import torch
from torch import nn

_PATIENCE = 30  # seconds of training


def play(env: gymnasium.Env, policy: nn.Module, limit: int) -> tuple[list, list[float]]:
    """One episode's log-probabilities and rewards. The recipe ignores the time limit."""
    observation, log_probs, rewards, terminated = env.reset()[0], [], [], False
    while not terminated and len(rewards) < limit:
        choices = torch.distributions.Categorical(policy(torch.from_numpy(observation)))
        action = choices.sample()
        observation, reward, terminated, _, _ = env.step(action.item())
        log_probs.append(choices.log_prob(action))
        rewards.append(reward)
    return log_probs, rewards


def main(seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # its fastest setting for a network this small
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed)
    policy = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2), nn.Softmax(-1))
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    lengths, seconds, solved_at, next_check = [], 0.0, None, 0
    while seconds < _PATIENCE and len(lengths) < 1000 and solved_at is None:
        start = time.perf_counter()
        log_probs, rewards = play(env, policy, 1500)
        for t in reversed(range(len(rewards) - 1)):
            rewards[t] += 0.99 * rewards[t + 1]
        to_go = torch.tensor(rewards)
        weights = (to_go - to_go.mean()) / (to_go.std() + 1e-8)
        optimizer.zero_grad()
        (-(torch.stack(log_probs) * weights).sum()).backward()
        optimizer.step()
        seconds += time.perf_counter() - start
        lengths.append(len(rewards))
        # Evaluation is slow and is not timed, so it waits for a promising streak.
        if min(lengths[-3:]) >= 475 and len(lengths) >= next_check:
            with torch.no_grad():
                score = sum(len(play(env, policy, 500)[1]) for _ in range(100)) / 100
            solved_at, next_check = seconds if score >= 475 else None, len(lengths) + 10
    held = psutil.Process().memory_info().rss
    json.dump({"rate": sum(lengths) / seconds, "solved_at": solved_at, "bytes": held}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
