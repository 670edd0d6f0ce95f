"""The same images, saved in every way that is read, and in some that are refused."""

import gzip
import io

import numpy as np
import pytest
from PIL import Image

import polypath
from polypath.data import fit, read_inputs

GREY = np.random.default_rng(0).integers(0, 256, (3, 8, 8), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (3, 4, 5, 3), np.uint8)
LABELS = [2, 0, 1]


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def table(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def png(pixels, mode=None):
    return saved(Image.fromarray(pixels).convert(mode).save, "PNG")


def load(inputs, labels=None, shape=(1, 1, 8, 8), clip=(0, 1), limit=None):
    return fit(read_inputs(inputs, labels, limit), shape, "net", clip, limit)


FLAT = GREY.reshape(3, -1)
WITH_LABELS = np.column_stack([LABELS, FLAT])
FILES = {
    "a.npy": saved(np.save, GREY),
    "b.npy": saved(np.save, np.asfortranarray(GREY[:, None] / 255).astype(">f8")),
    "c.npz": saved(np.savez_compressed, x_train=FLAT[:1], x_test=FLAT),
    "d-idx3-ubyte.gz": gzip.compress(idx(GREY)),
    "e.csv": table(FLAT),
    "f.CSV": "\ufeffMy images\r\n\r\n" + table([["", *range(64)], *np.c_[:3, FLAT]], ", ", ",\r\n"),
    "g.txt": saved(np.savetxt, FLAT / 255),
    "h.csv": table(FLAT, ";"),
}


@pytest.mark.parametrize("name", FILES)
def test_arrays_as_people_save_them(files, name):
    dataset = load(files.write(FILES[name], name))
    assert dataset.values == pytest.approx(FLAT / 255) and dataset.labels is None
    assert dataset.picture.image(dataset.values[1])[..., 0] == pytest.approx(GREY[1] / 255)


def test_labels_from_everywhere(files):
    header = ["Label", *(f"p{k}" for k in range(64))]
    for inputs, labels in [
        (files.write(saved(np.savez, x=GREY, y=LABELS), "a.npz"), None),
        (files.write(table([header, *WITH_LABELS]), "b.csv"), None),
        (files.write(table(WITH_LABELS), "c.csv"), "first"),
        (GREY, "2,0,1"),
        (GREY, np.eye(3)[LABELS]),
        (GREY, files.write(idx(np.uint8(LABELS)), "labels")),
        (GREY, files.write("id,label\na,2\nb,0\nc,1\n", "d.csv")),
    ]:
        dataset = load(inputs, labels, limit=2)
        assert dataset.labels.tolist() == LABELS[:2] and (dataset.values == FLAT[:2] / 255).all()


def test_class_folders(files):
    for folder, names in {"digits": ["10", "2", "7"], "words": ["dog", "Cat", "ant"]}.items():
        for name, image, mode in zip(names, GREY, ["L", "RGB", "LA"], strict=True):
            files.write(png(image, mode), f"{folder}/{name}/image.PNG")
            files.write("", f"{folder}/{name}/._image.png")
    digits, words = load(files.folder / "digits"), load(files.folder / "words")
    assert digits.labels.tolist() == [2, 7, 10] and (digits.values == FLAT[[1, 2, 0]] / 255).all()
    assert [words.folders[k] for k in words.labels] == list(words.folders) == ["Cat", "ant", "dog"]
    with pytest.raises(polypath.InputError, match="3 class folders, but net has 10"):
        words.check_classes(10, "net")


@pytest.mark.parametrize("axis", [1, 3])
def test_the_channel_order_comes_from_the_model(files, axis):
    wanted = np.moveaxis(COLOUR, 3, axis)
    paths = [files.write(png(image), f"{k}.png") for k, image in enumerate(COLOUR)]
    for inputs in (paths, files.folder, COLOUR, np.moveaxis(COLOUR, 3, 1)):
        dataset = load(inputs, shape=(1, *wanted.shape[1:]), clip=(-1, 1))
        assert dataset.values == pytest.approx(wanted.reshape(3, -1) / 127.5 - 1)
        assert dataset.picture.image(dataset.values[2]) == pytest.approx(COLOUR[2] / 255)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.npy", FILES["a.npy"], {"clip": None}, "pixel scale is ambiguous"),
        ("a.csv", FILES["e.csv"], {"clip": None}, "pixel scale is ambiguous"),
        ("a.npy", saved(np.save, GREY + 0.5), {}, "outside --clip 0 1"),
        ("a.npy", saved(np.save, GREY * np.nan), {}, "has the value nan"),
        ("a.npy", saved(np.save, np.array([{}])), {}, "it holds object"),
        ("a.npy", FILES["a.npy"][:-5], {}, "do not fit the shape"),
        ("a.npy", FILES["a.npy"][:30], {}, "header is damaged"),
        ("a.npy", FILES["a.npy"], {"labels": [1, 2]}, "3 inputs, but there are 2 labels"),
        ("a.npy", FILES["a.npy"], {"labels": [1, 2, 0.5]}, "not a class number"),
        ("a.npy", FILES["a.npy"], {"shape": (1, 1, 4, 16)}, r"takes \[1, 1, 4, 16\]"),
        ("a.npz", saved(np.savez, a=GREY, b=GREY), {}, "name the inputs x"),
        ("a.npz", FILES["c.npz"][:-40], {}, "a.npz"),
        ("a.idx", b"\0\0\x08\x02" + b"\xff" * 8, {}, "do not fit the shape"),
        ("a.csv", table(WITH_LABELS), {}, "--labels first"),
        ("a.csv", "1,2\n3\n", {}, "a.csv:2: 1 values"),
        ("a.csv", "1,2\n#DIV/0!,3\n", {}, "a.csv:2: .*DIV"),
        ("a.csv", "0.5,oops\n", {}, "a.csv:1: .*oops"),
        ("a.csv", "0,5;0,25\n", {}, "a.csv:1: .*such as 0.5"),
        ("a.png", png(COLOUR[0]), {"shape": (1, 60)}, "channel order is not known"),
        ("a.png", png(np.zeros((8, 8, 4), np.uint8)), {}, "transparent"),
        ("a.png", b"no image", {}, "not an image"),
        ("a.pkl", b"\x80\x04K\x01.", {}, "expected .npy"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusals(files, name, content, options, message):
    with pytest.raises(polypath.InputError, match=message):
        load(files.write(content, name), **options)
