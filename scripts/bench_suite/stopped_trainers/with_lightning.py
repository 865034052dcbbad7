"""A stock Lightning script, which saves as each epoch ends."""

import device
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = device.Net()

    def training_step(self, batch):
        return self.net(batch)

    def on_train_batch_end(self, *_):
        device.stamp("step", self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


loader = torch.utils.data.DataLoader(device.examples(), batch_size=8, shuffle=True, num_workers=1)
lightning.Trainer(max_epochs=3).fit(Model(), loader)
