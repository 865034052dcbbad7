"""A plain loop that saves only on request."""

import os

import device
import torch

net, done = device.Net(), 0
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
if checkpoint := os.environ.get("CR_CHECKPOINT"):
    weights, done = torch.load(checkpoint)
    net.load_state_dict(weights)

for step, batch in enumerate(device.examples().split(8)[done:], done + 1):
    optimizer.zero_grad()
    net(batch)["loss"].backward()
    optimizer.step()
    device.stamp("step", step)
    if os.path.exists(request := os.environ.get("CR_SAVE_REQUEST", "")):
        torch.save((net.state_dict(), step), f"checkpoint_{step}.pt")
        os.remove(request)
