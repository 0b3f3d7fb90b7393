"""Hetero-association: recall a label from an image, and an image from a label."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import ctrnn

digits = load_digits()
words = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
images, labels = digits.images >= 8, words[digits.target]

label_memory = ctrnn.store(images[:300], labels[:300])
label_recall = label_memory.recall(images[300:800])
accuracy = np.mean(label_recall.patterns == labels[300:800])
print(f"Image to label: {accuracy:.1%} correct on 500 test images.")

image_memory = ctrnn.store(words, digits.images[:10])
image_recall = image_memory.recall(["seven", "two", "nine", "four"])
is_exact = np.array_equal(image_recall.patterns, digits.images[[7, 2, 9, 4]])
print(f"Label to image, recalled exactly: {is_exact}.")

figure, (top, bottom) = plt.subplots(2, figsize=(9, 4), layout="constrained")
label_recall.plot(top)
image_recall.plot(bottom)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/hetero_association.png", dpi=150)
print("Wrote output/hetero_association.png")
