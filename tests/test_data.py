import gzip
import io
import pickle
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from scipy.io import savemat
from torchvision import datasets, transforms

from harness.data import archive, load_data
from harness.data.arrays import from_arrays
from tests.subjects import SHARED, needs_shared

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])
IDENTITY = from_arrays(PIXELS, LABELS).sha256
FASHION = Path("/usr/share/datasets/fashion-mnist")


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def class_folders(path, pixels=PIXELS):
    for number, (image, label) in enumerate(zip(pixels, LABELS, strict=True)):
        (path / "abc"[label]).mkdir(parents=True, exist_ok=True)
        (path / "abc"[label] / f"{number}.PNG").write_bytes(png(image))
    (path / "a/.DS_Store").write_bytes(b"junk")
    (path / "a/._0.png").write_bytes(b"junk")


def npz(path, **arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


WRITERS = {
    "uint8": lambda path: npz(path, x=PIXELS, y=LABELS),
    "float64-nchw": lambda path: npz(path, images=PIXELS.transpose(0, 3, 1, 2) / 255, labels=LABELS.astype(np.uint16)),
    "keras": lambda path: npz(path, x_train=PIXELS[:2], y_train=LABELS[:2], x_test=PIXELS, y_test=LABELS[:, None]),
    "one-hot": lambda path: npz(path, x=PIXELS, y=np.eye(3, dtype=bool)[LABELS]),
    "smoothed": lambda path: npz(path, x=PIXELS, y=0.9 * np.eye(3)[LABELS] + 0.1 / 3),
    "val-keys": lambda path: npz(path, x_train=PIXELS[:2], y_train=LABELS[:2], x_val=PIXELS, y_val=LABELS),
    "bare-and-val-keys": lambda path: npz(path, x=PIXELS[:2], y=LABELS[:2], validX=PIXELS, validY=LABELS),
    "unlabelled-test-keys": lambda path: npz(path, x_test=PIXELS[:2], y_test=[-1, -1], x_val=PIXELS, y_val=LABELS),
    "cifar-batch": lambda path: path.write_bytes(
        pickle.dumps({b"data": PIXELS.transpose(0, 3, 1, 2).reshape(6, -1), b"labels": LABELS.tolist()}, 2)
    ),
    "text-labels": lambda path: npz(path, x=PIXELS, y=np.array(list("abc"))[LABELS]),
    "dict-of-splits": lambda path: torch.save({"train": (PIXELS[:2], LABELS[:2]), "val": (PIXELS, LABELS)}, path),
    "pickled-pair": lambda path: path.write_bytes(pickle.dumps((PIXELS, LABELS), 5)),
    "int64-pixels": lambda path: npz(path, X=PIXELS.astype(">i8"), Y=LABELS.astype(float)),
    "pt-pair": lambda path: torch.save((torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS)), path),
    "pt-dict": lambda path: torch.save({"data": PIXELS, "targets": LABELS.tolist()}, path),
    "folders": class_folders,
    "split-folders": lambda path: (class_folders(path / "val"), class_folders(path / "train", 255 - PIXELS)),
    "parquet": lambda path: parquet.write_table(
        pa.table({"img": [{"bytes": png(p), "path": None} for p in PIXELS], "label": LABELS}), path
    ),
}


@pytest.mark.parametrize("form", WRITERS)
def test_identity_is_the_content_whatever_the_form(tmp_path, form):
    WRITERS[form](tmp_path / "my data")
    assert load_data(tmp_path / "my data").sha256 == IDENTITY


def test_one_pixel_or_label_changes_the_identity():
    changed = PIXELS.copy()
    changed[3, 4, 5, 1] ^= 1
    assert IDENTITY not in (from_arrays(changed, LABELS).sha256, from_arrays(PIXELS, LABELS[::-1]).sha256)


def test_large_archives_are_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "IN_MEMORY_BYTES", 100)
    WRITERS["uint8"](tmp_path / "big.npz")
    assert isinstance(archive.MappedArchive(tmp_path / "big.npz")["x"], np.memmap)
    assert load_data(tmp_path / "big.npz").sha256 == IDENTITY


@pytest.mark.parametrize(
    ("name", "kind", "labels", "names"),
    [
        ("cifar10", datasets.CIFAR10, "labels", "label_names"),
        ("cifar100", datasets.CIFAR100, "fine_labels", "fine_label_names"),
    ],
)
def test_cifar_in_torchvisions_format(tmp_path, monkeypatch, name, kind, labels, names):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda path, _: Path(path).exists())
    folder = tmp_path / "cache/data" / kind.base_folder
    folder.mkdir(parents=True)
    for file, _ in kind.train_list + kind.test_list:
        (folder / file).write_bytes(
            pickle.dumps({"data": PIXELS.transpose(0, 3, 1, 2).reshape(6, -1), labels: LABELS.tolist()})
        )
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({names: list("abc")}))
    assert {load_data(source).sha256 for source in (name, folder, folder.parent)} == {IDENTITY}
    assert len(load_data(name, "train")) == 6 * len(kind.train_list)


def test_svhn_in_torchvisions_format(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda _: True)
    savemat(
        tmp_path / "test_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
    )
    assert load_data(tmp_path).sha256 == IDENTITY


@pytest.mark.parametrize(("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_idx_files_read_as_torchvision_reads_them(tmp_path, name, folder):
    raw = tmp_path / "cache/data" / folder / "raw"
    raw.mkdir(parents=True)
    for split in "train", "t10k":
        (raw / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, 6, 32, 32) + PIXELS[..., 0].tobytes()
        )
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 6) + bytes(LABELS.tolist()))
    for path in raw.glob("t10k*"):
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert {load_data(source).sha256 for source in (name, raw, tmp_path / "t10k-images-idx3-ubyte.gz")} == {
        from_arrays(PIXELS[..., 0], LABELS).sha256
    }


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_real_fashion_mnist():
    data = load_data(FASHION)
    assert (data.shape, data.labels.bincount().tolist(), data.labels[:3].tolist()) == (
        (1, 28, 28),
        [1000] * 10,
        [9, 2, 1],
    )


def test_large_pictures_are_cropped_as_torchvision_does(tmp_path):
    pictures = [np.resize(PIXELS, (300 + 10 * number, 400, 3)) for number in range(6)]
    pictures[1] = pictures[1][..., 0]
    class_folders(tmp_path / "big", pictures)
    with pytest.raises(ValueError, match="--image-size"):
        load_data(tmp_path / "big")
    data = load_data(tmp_path / "big", image_size=224)
    usual = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])
    assert torch.equal(
        data.images(torch.arange(6)), torch.stack([usual(Image.fromarray(p).convert("RGB")) for p in pictures])
    )
    assert "256" in data.info.preprocessing


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: None, "no such data"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "holds no data set"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "HTML page"),
        (lambda path: npz(path, pictures=PIXELS), "found the keys pictures"),
        (lambda path: npz(path, x=PIXELS, data=PIXELS, y=LABELS), "cannot tell which"),
        (lambda path: npz(path, x=PIXELS, y=1 - np.eye(3)[LABELS]), "one-hot"),
        (lambda path: npz(path, x=PIXELS * 1.0, y=LABELS), "divide by 255"),
        (lambda path: (class_folders(path), (path / "b/9.png").write_text("x")), r"9\.png"),
        (lambda path: class_folders(path / "train"), "no test split"),
    ],
)
def test_bad_data_names_its_cause(tmp_path, write, words):
    write(tmp_path / "data")
    with pytest.raises(ValueError, match=words):
        load_data(tmp_path / "data")


@needs_shared
def test_the_jpeg_copy_is_not_cifar10():
    exact, jpeg = (
        load_data(SHARED / "data" / name, n=200) for name in ("cifar10-test-1000.npz", "cifar10-jpeg-test.parquet")
    )
    assert torch.equal(exact.labels, jpeg.labels)
    assert (exact.pixels.float() - jpeg.pixels).abs().mean() < 8
    assert exact.sha256 != jpeg.sha256


def mnist_downloads(monkeypatch):
    """Stands in for torchvision's servers, and lists the archives that were asked for."""
    contents = {
        "images": struct.pack(">4I", 2051, 2, 28, 28) + bytes(1568),
        "labels": struct.pack(">2I2B", 2049, 2, 0, 1),
    }
    asked = []

    def download(url, root, filename, md5):
        archive = Path(root, filename)
        if not archive.exists():
            asked.append(filename)
            time.sleep(0.02)
            archive.write_bytes(gzip.compress(contents[filename.split("-")[1]]))

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download)
    return asked


def test_simultaneous_readers_download_once(monkeypatch):
    asked = mnist_downloads(monkeypatch)
    with ThreadPoolExecutor(3) as pool:
        assert [len(data) for data in pool.map(load_data, ["mnist"] * 3)] == [2, 2, 2]
    assert len(asked) == 4


def test_a_download_that_was_damaged_later_is_unpacked_again(tmp_path, monkeypatch):
    mnist_downloads(monkeypatch)
    sound = load_data("mnist").sha256
    (tmp_path / "cache/data/MNIST/raw/t10k-images-idx3-ubyte").write_bytes(b"cut")
    assert load_data("mnist").sha256 == sound
