"""Which split is read from a folder, and which of its examples."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torch import nn

from harness import evaluate
from harness.data import data_of, load_data
from harness.data.arrays import from_arrays
from harness.data.sampling import sample_rows
from tests.subjects import SHARED, needs_shared
from tests.test_data import IDENTITY, LABELS, PIXELS, class_folders, npz, png

OTHERS = 255 - PIXELS
TYPED = {"huggingface": json.dumps({"info": {"features": {"jpg": {"_type": "Image"}, "cls": {"_type": "ClassLabel"}}}})}


def table(path, pixels=PIXELS, labels=LABELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"image": [{"bytes": png(image)} for image in pixels], "label": labels}), path)


def shards(folder, *names):
    for name, rows in zip(names, np.array_split(np.arange(6), len(names)), strict=True):
        table(folder / name, PIXELS[rows], LABELS[rows])


def loose(folder):
    folder.mkdir(parents=True)
    (folder / "0.png").write_bytes(png(OTHERS[0]))


@pytest.mark.parametrize(
    ("train", "test"),
    [("Training", "Testing"), ("train", "valid"), ("TRAIN", "TestSet"), ("seg_train/seg_train", "seg_test/seg_test")],
)
def test_split_folders_by_their_usual_names(tmp_path, train, test):
    class_folders(tmp_path / "set" / train, OTHERS)
    class_folders(tmp_path / "set" / test)
    assert load_data("set").sha256 == IDENTITY
    assert load_data("set", "train").sha256 == from_arrays(OTHERS, LABELS).sha256


LAYOUTS = {
    "numbered": lambda root: shards(root, "0000.parquet", "0001.parquet"),
    "spark": lambda root: shards(root, "part-00000-9f3a77aa-c000.snappy.parquet", "part-00001-9f3a77aa-c000.parquet"),
    "lettered": lambda root: shards(root, "part-a.parquet", "part-b.parquet"),
    "typed-columns": lambda root: parquet.write_table(
        pa.table({"jpg": [{"bytes": png(image)} for image in PIXELS], "cls": LABELS}, metadata=TYPED),
        root / "0.parquet",
    ),
    "underscored-class": lambda root: (class_folders(root), (root / "a").rename(root / "__background__")),
    "converted": lambda root: (shards(root / "default/test", "0000.parquet"), table(root / "default/train/0.parquet")),
    "other-splits": lambda root: (
        shards(root / "data", "test-00000-of-00002-ab12.parquet", "test-00001-of-00002-cd34.parquet"),
        table(root / "data/test_blurred-00000-of-00001.parquet", OTHERS),
    ),
    "unlabelled-table": lambda root: (
        table(root / "test.parquet", OTHERS, [-1] * 6),
        table(root / "validation.parquet"),
    ),
    "text-labels": lambda root: table(root / "all.parquet", labels=list("abcabc")),
    "unlabelled-folder": lambda root: (loose(root / "test"), class_folders(root / "val")),
    "unlabelled-subfolder": lambda root: (loose(root / "test/images"), class_folders(root / "validation")),
    "notebook-copies": lambda root: (
        class_folders(root),
        loose(root / "a/.ipynb_checkpoints"),
        loose(root / "__MACOSX"),
    ),
    "jfif": lambda root: (class_folders(root), (root / "a/0.PNG").rename(root / "a/0.jfif")),
    "classes-like-splits": lambda root: (
        class_folders(root),
        (root / "b").rename(root / "test_tube"),
        (root / "c").rename(root / "train"),
    ),
    "file-per-split": lambda root: (
        npz(root / "train.npz", x=OTHERS, y=LABELS),
        npz(root / "val.npz", x=PIXELS, y=LABELS),
    ),
    "npy": lambda root: (np.save(root / "X_test.npy", PIXELS), np.save(root / "y_test.npy", LABELS)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_test_split_is_found(layout):
    Path("set").mkdir()
    LAYOUTS[layout](Path("set"))
    assert load_data("set").sha256 == IDENTITY


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["full/test-0.parquet", "cropped/test-0.parquet"], r"several data sets \(cropped, full\)"),
        (["test_a.parquet", "test_b.parquet"], "several data sets"),
        (["cifar10.parquet", "cifar100.parquet"], "several data sets"),
        (["train-0.parquet"], "no test split"),
    ],
)
def test_different_sets_are_never_merged(files, words):
    for file in files:
        table(Path("set", file))
    with pytest.raises(ValueError, match=words):
        load_data("set")


def test_split_folders_of_loose_pictures_are_not_two_classes():
    for name in "Training", "Testing":
        loose(Path("set", name))
    with pytest.raises(ValueError, match="no data set with labels"):
        load_data("set")


@pytest.mark.parametrize(("name", "split"), [("seg_train", "train"), ("TrainSet", "train"), ("train_run_3", None)])
def test_a_folder_may_call_itself_the_training_split(name, split):
    class_folders(Path(name))
    assert load_data(name).split == split


def test_a_photo_past_the_limit_may_be_resized():
    class_folders(Path("set"))
    Image.new("RGB", (4288, 40)).save("set/a/wide.jpg")
    assert load_data("set", image_size=16).pixels.shape == (7, 3, 16, 16)


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(10).repeat(100),
        np.tile(np.arange(10).repeat(50), 2),
        np.r_[np.zeros(100, int), np.random.default_rng(0).integers(0, 10, 9900)],
        np.r_[np.random.default_rng(0).integers(0, 5, 500), np.random.default_rng(0).integers(5, 10, 500)],
    ],
)
def test_a_sample_of_ordered_labels_has_every_class(labels):
    assert np.bincount(labels[sample_rows(torch.tensor(labels), 100, "")], minlength=10).min() >= 8


@pytest.mark.parametrize(("classes", "size"), [(2, 60), (10, 400), (10, 10_000), (1000, 5000)])
def test_a_sample_of_shuffled_labels_is_their_head(classes, size):
    for seed in range(20):
        labels = torch.randint(classes, (size,), generator=torch.Generator().manual_seed(seed))
        assert all(sample_rows(labels, n, "") == slice(n) for n in (1, 5, 20, size // 10, size // 2))


@needs_shared
@pytest.mark.parametrize(("file", "key"), [("mnist.npz", "y_test"), ("cifar10-test-1000.npz", "y")])
def test_public_test_sets_keep_their_first_examples(file, key):
    labels = torch.tensor(np.load(SHARED / "data" / file)[key]).long()
    assert all(sample_rows(labels, n, "") == slice(n) for n in range(1, 1000, 7))


def test_sorted_parquet_and_arrays_give_the_same_sample():
    labels = np.sort(LABELS)
    table(Path("sorted.parquet"), labels=labels)
    npz(Path("sorted.npz"), x=PIXELS, y=labels)
    assert load_data("sorted.parquet", n=3).labels.tolist() == [0, 1, 2]
    assert load_data("sorted.parquet", n=3).sha256 == load_data("sorted.npz", n=3).sha256


def record_on(images, labels):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 3))
    return evaluate(model, images, labels, protocol="fgsm").record


def test_a_record_finds_its_examples_however_they_were_chosen():
    labels = np.sort(LABELS)
    npz(Path("sorted.npz"), x=PIXELS, y=labels)
    npz(Path("splits.npz"), x=PIXELS, y=labels, x_val=OTHERS, y_val=labels)
    spread, first = record_on(load_data("sorted.npz", n=3), None), record_on(PIXELS[:3], labels[:3])
    for record, source in (spread, "sorted.npz"), (first, "sorted.npz"), (first, "splits.npz"):
        assert data_of(record, source).sha256 == record.data.sha256


def test_a_record_may_number_the_classes_otherwise_but_not_regroup_them():
    class_folders(Path("set"))
    assert data_of(record_on(PIXELS, 2 - LABELS), "set").labels.tolist() == (2 - LABELS).tolist()
    for labels in LABELS // 2, np.sort(LABELS):
        with pytest.raises(ValueError, match="not those that were measured"):
            data_of(record_on(PIXELS, labels), "set")
