import hydra
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from tiny import Model


@hydra.main(version_base=None)
def main(cfg):
    lightning.seed_everything(0)
    saver = ModelCheckpoint("kept", "{epoch:02d}-{val_loss:.2f}", monitor="val_loss", save_last=True)
    trainer = lightning.Trainer(max_epochs=cfg.epochs, callbacks=[saver, TQDMProgressBar()])
    trainer.fit(Model(), ckpt_path=cfg.get("ckpt_path"))


main()
