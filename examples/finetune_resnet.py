"""Fine-tunes the last stage of a pretrained ResNet-18 to read handwritten digits.

    pip install scikit-learn huggingface_hub
    python examples/finetune_resnet.py

The weights are timm/resnet18.a1_in1k (Wightman, Touvron and Jégou, 2021). The images are part of
Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, 1998, CC BY 4.0), and ship inside scikit-learn.
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

IMAGENET_MEAN, IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
    ..., None, None
]
BATCH = 32


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(y + self.downsample(x))


class DigitReader(nn.Module):
    """ResNet-18 under the names that its published weights use, with a new head."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.head = nn.Linear(512, 10)

    def forward(self, digits):  # [N, 8, 8], from 0 to 16
        grey = F.interpolate(digits.unsqueeze(1) / 16, size=64, mode="bilinear")
        x = F.relu(self.bn1(self.conv1((grey - IMAGENET_MEAN) / IMAGENET_STD)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(F.max_pool2d(x, 3, 2, 1)))))
        return self.head(x.mean((2, 3)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--weights", help="a safetensors file to use instead of the hub's")
    options = parser.parse_args()

    rt.manual_seed(0)
    model = DigitReader()
    weights = options.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    keys = rt.load_weights(model, weights, strict=False)
    print(f"New: {keys.missing_keys}. Left out: {keys.unexpected_keys}.")

    # In eval mode the frozen stages give each image the same features every time, so `fit`
    # computes them once.
    rt.freeze(model)
    rt.unfreeze(model, ["layer4", "head"])
    model.eval().layer4.train()

    digits = load_digits()
    x, test_x, y, test_y = train_test_split(digits.images, digits.target, random_state=0)
    optimizer = optim.AdamW(model.parameters())
    steps = options.epochs * -(-len(x) // BATCH)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-3, total_steps=steps)
    trainer = rt.Trainer(model, F.cross_entropy, optimizer, scheduler=scheduler)
    print(*str(trainer.explain(x[:BATCH], y[:BATCH])).splitlines()[-2:], sep="\n")

    start = time.perf_counter()
    trainer.fit(x, y, epochs=options.epochs, batch_size=BATCH, progress=True)
    seconds = time.perf_counter() - start
    print(f"Trained on {len(x)} images for {options.epochs} epochs in {seconds:.1f} s.")
    accuracy = trainer.evaluate(test_x, test_y, metrics=["accuracy"])["accuracy"]
    print(f"Accuracy on {len(test_x)} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
