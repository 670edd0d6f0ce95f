"""The same images, saved in every way that is read, and in some that are refused."""

import gzip
import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image

import polypath
from polypath.data import fit, read_inputs
from polypath.robustness.preparation import prepare
from support import dense, model, node

GREY = np.random.default_rng(0).integers(0, 256, (3, 8, 8), np.uint8)
GREY[2, 0, 0] = 255  # so that bytes need no --white
COLOUR = np.random.default_rng(1).integers(0, 256, (3, 4, 5, 3), np.uint8)
COLOUR[2, 0, 0, 0] = 255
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


def load(inputs, labels=None, shape=(1, 1, 8, 8), clip=(0, 1), limit=None, white=None, header=None):
    return fit(read_inputs(inputs, labels, limit, header), shape, "net", clip, limit, white)


FLAT = GREY.reshape(3, -1)
WITH_LABELS = np.column_stack([LABELS, FLAT])
KERAS = {"x_test": GREY, "y_test": LABELS}
FILES = {
    "a.npy": saved(np.save, GREY),
    "b.npy": saved(np.save, np.asfortranarray(GREY[:, None] / 255).astype(">f8")),
    "c.npz": saved(np.savez_compressed, FLAT),
    "d-idx3-ubyte.gz": gzip.compress(idx(GREY)),
    "e.csv": table(FLAT),
    "f.CSV": "\ufeffMy images\r\n\r\n" + table([["", *range(64)], *np.c_[:3, FLAT]], ", ", ",\r\n"),
    "g.txt": saved(np.savetxt, FLAT / 255),
    "h.csv": table(FLAT, ";"),
}


@pytest.mark.parametrize("name", FILES)
def test_arrays_as_people_save_them(files, name):
    white = 255 if name.lower().endswith("csv") else None
    dataset = load(files.write(FILES[name], name), white=white)
    assert dataset.values == pytest.approx(FLAT / 255) and dataset.labels is None
    assert dataset.picture.image(dataset.values[1])[..., 0] == pytest.approx(GREY[1] / 255)


def test_labels_from_everywhere(files):
    header = ["Label", *(f"p{k}" for k in range(64))]
    for inputs, labels in [
        (files.write(saved(np.savez, x=GREY, y=LABELS), "a.npz"), None),
        (files.write(table([header, *WITH_LABELS]), "b.csv"), None),
        (files.write(table(WITH_LABELS), "c.csv"), "first"),
        (files.write(table([header, *WITH_LABELS]), "e.csv"), "first"),
        (files.write(table([["kind", *header[1:]], *WITH_LABELS]), "f.csv"), "kind"),
        (files.write(table([[*header[1:], "target"], *np.c_[FLAT, LABELS]]), "g.csv"), "last"),
        (files.write(table([["label", *range(64)], *WITH_LABELS]), "h.csv"), None),
        (files.write(saved(np.savetxt, WITH_LABELS, header=" ".join(header)), "i.txt"), None),
        (files.write(saved(np.savez, images=GREY, lbls=LABELS), "j.npz"), "lbls"),
        (f"{files.write(saved(np.savez, GREY, LABELS), 'k.npz')}:arr_0", "arr_1"),
        (files.write(saved(np.savez, x_train=GREY[::-1], y_train=[0] * 3, **KERAS), "l.npz"), None),
        (GREY, files.write(",0\n0,2\n1,0\n2,1\n", "series.csv")),
        (GREY, f"{files.write(table([['a', 'b'], *zip('xyz', LABELS, strict=True)]), 'm.csv')}:b"),
        (GREY, "2,0,1"),
        (GREY, np.eye(3)[LABELS]),
        (GREY, files.write(idx(np.uint8(LABELS)), "labels")),
        (GREY, files.write("id,label\na,2\nb,0\nc,1\n", "d.csv")),
    ]:
        dataset = load(inputs, labels, limit=2, white=255)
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
        ("a.npz", saved(np.savez, a=GREY, b=GREY), {}, "which are the inputs.*a.npz:a"),
        ("a.npz", saved(np.savez, images=GREY, lbls=LABELS), {}, "--labels lbls"),
        ("a.npz", saved(np.savez, x=GREY, y=LABELS, labels=LABELS), {}, "which are the labels"),
        ("a.npz", saved(np.savez, x_test=GREY, y_train=LABELS), {}, "which are the labels"),
        ("a.npz", saved(np.savez, x=GREY, data=GREY, y=LABELS), {}, "which are the inputs"),
        ("a.csv", table(FLAT // 15), {}, "--white"),
        ("a.csv", FILES["e.csv"], {}, "--white"),
        ("a.npy", saved(np.save, GREY // 15), {}, "--white"),
        ("a.npy", FILES["a.npy"], {"white": 16}, "outside 0 to --white 16"),
        ("a.npy", saved(np.save, COLOUR), {"shape": (1, 60)}, "--shape 4,5,3 or --shape 3,4,5"),
        ("a.npy", saved(np.save, np.zeros((2, 3))), {"shape": (1, 6)}, r"each input is \[3\]"),
        ("a.csv", table(np.zeros((8, 8))), {"shape": (1, 64)}, r"each input is \[8\]"),
        ("a.csv", "0,1,2\n0.5,0.5,0.5\n", {}, "a.csv:1: .*--header or --no-header"),
        ("a.csv", "0,1,2,0\n5,5,5,1\n", {}, "a.csv:1: .*--header or --no-header"),
        ("a.csv", "# red, green, blue\n0,1,2\n0.5,0.5,0.5\n", {}, "a.csv:2: .*--no-header"),
        ("a.csv", "0,1,2\n", {}, "a.csv:1: .*--no-header"),
        ("a.csv", "id,a\n1,0.5\nTotal,0.5\n", {}, "a.csv:3: the row Total"),
        ("a.csv", "400,410\n0.5,0.5\n", {}, "a.csv:1: .*--header or --no-header"),
        ("a.csv", "a,label\nx,0.5,1\n", {}, "a.csv:1: the header has 2 names"),
        ("a.csv", "NA,NA\n0.5,0.5\n", {}, "a.csv:1: .*NA"),
        ("a.csv", "0.5,0.5\n#0.5,0.5\n", {}, "a.csv:2: .*#0.5"),
        ("a.csv", "a,label\n0.5,1\n0.5,\n", {}, "a.csv:3: column label holds nothing"),
        ("a.csv", "label,a,target\n0,0.5,1\n", {}, "label and target may be the labels"),
        ("a.npz", FILES["c.npz"][:-40], {}, "a.npz"),
        ("a.idx", b"\0\0\x08\x02" + b"\xff" * 8, {}, "do not fit the shape"),
        ("a.csv", table(WITH_LABELS), {}, "--labels first"),
        ("a.csv", "2,1\n3\n", {}, "a.csv:2: 1 values"),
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


def test_levels_are_scaled_by_the_white_that_is_given():
    assert (load(FLAT // 16, white=16).values == FLAT // 16 / 16).all()
    assert (load(FLAT // 16, clip=(0, 16)).values == FLAT // 16).all()


@pytest.mark.parametrize(("header", "count"), [(True, 1), (False, 2)])
def test_a_header_of_numbers_is_settled_by_the_option(files, header, count):
    path = files.write("0,1,2\n0.5,0.5,0.5\n", "a.csv")
    assert load(path, shape=(1, 3), clip=None, header=header).values.shape == (count, 3)


def test_long_rows_with_spaces_between(files):
    values = np.random.default_rng(0).random((2, 12_288))
    path = files.write(saved(np.savetxt, values), "a.txt")
    assert (load(path, shape=(1, 12_288)).values == values).all()


def write_numbered(files, folder):
    """Image k is all of level k."""
    for k in range(12):
        files.write(png(np.full((8, 8), k, np.uint8)), f"{folder}/{k}.png")
    return files.folder / folder


@pytest.mark.parametrize("row", ["{}", "{}.png"])
@pytest.mark.parametrize("place", ["labels.csv", "flat/labels.csv"])
def test_labels_go_to_the_files_that_their_ids_name(files, row, place):
    rows = [[row.format(k), k % 3] for k in sorted(range(12), key=str)]
    labels = files.write(table([["id", "label"], *rows]), place)
    dataset = load(write_numbered(files, "flat"), labels, clip=(0, 255))
    assert (dataset.labels == dataset.values[:, 0] % 3).all() and len(dataset.labels) == 12


def test_labels_go_to_the_rows_that_their_ids_name(files):
    inputs = files.write("id,x\n#7,0.25\n#5,0.5\n", "x.csv")
    labels = files.write("id,label\n#5,0\n#7,1\n", "y.csv")
    assert load(inputs, labels, shape=(1, 1)).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n0,\n1,\n2,\n", "y.csv:2: column label holds nothing"),
        ("0,\n1,\n2,\n", "labels is empty"),
        ("id\n0\n1\n2\n", "no column of labels"),
        ("id,label\n2,0\n0,0\n1,1\n", "not in the order of column id"),
        ("a,b\n2,0\n0,0\n1,1\n", "several columns may be the labels"),
        ("0\n2\n0\n1\n", "3 inputs, but there are 4 labels; if their first row is a header"),
    ],
)
def test_ambiguous_labels(files, text, message):
    with pytest.raises(polypath.InputError, match=message):
        load(GREY, files.write(text, "y.csv"))


def test_labels_for_a_folder_need_ids_that_match_unless_its_order_is_plain(files):
    folder = write_numbered(files, "flat")
    with pytest.raises(polypath.InputError, match="order of the labels is ambiguous"):
        load(folder, [0] * 12)
    with pytest.raises(polypath.InputError, match="no row with the id 0"):
        load(folder, files.write(table([["id", "label"], *np.c_[1:13, [0] * 12]]), "y.csv"))


def test_no_file_in_a_folder_is_skipped(files):
    for name in ("0/a.png", "0/b.jfif", "1/c", "1/__d.png", "1/.e.png"):
        files.write(png(GREY[0]), f"set/{name}")
    for name in ("README.txt", ".DS_Store", "0/Thumbs.db", "__MACOSX/0/._a.png"):
        files.write("litter", f"set/{name}")
    assert len(load(files.folder / "set").values) == 5
    files.write(png(GREY[0]), "set/1/more/f.png")
    with pytest.raises(polypath.InputError, match="more: a folder within a class folder"):
        load(files.folder / "set")


@pytest.mark.parametrize("limit", [None, 1])
def test_no_refusal_depends_on_the_limit(files, limit):
    for k, image in enumerate(GREY):
        files.write(png(image), f"from_one/{k + 1}/a.png")
    with pytest.raises(polypath.InputError, match="has the label 3, but net has classes 0 to 2"):
        load(files.folder / "from_one", limit=limit).check_classes(3, "net")
    for content, message in {png(GREY[0])[:-40]: "truncated", b"HEIC": "not an image"}.items():
        files.write(content, "from_one/3/z.png")
        with pytest.raises(polypath.InputError, match=message):
            load(files.folder / "from_one", limit=limit)
    for value in (np.nan, 2):
        with pytest.raises(polypath.InputError, match=f"input 1 has the value {value}"):
            load(np.array([[0.5], [value]]), shape=(1, 1), limit=limit)


def deep_colour_png():
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(b"\0\1\2\3\4\5\6"), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


DEEP = Image.fromarray(GREY[0] * np.uint16(200))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(DEEP.save, "TIFF", tiffinfo={339: 2}), "signed"),
        (saved(Image.fromarray(GREY[0].astype(np.int32) - 1000).save, "TIFF"), "signed"),
        (saved(DEEP.save, "TIFF", tiffinfo={262: 0}), "0 for white"),
        (saved(DEEP.save, "TIFF", save_all=True, append_images=[DEEP]), "several frames"),
        (deep_colour_png(), "16 bits in each of several channels"),
        (b"P6 1 1 65535 \1\2\3\4\5\6", "16 bits in each of several channels"),
        (saved(Image.new("CMYK", (8, 8)).save, "JPEG"), "CMYK"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_that_would_be_misread(files, content, message):
    with pytest.raises(polypath.InputError, match=message):
        load(files.write(content, "image"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_grey_images_of_16_bits(files, kind):
    dataset = load(files.write(saved(DEEP.save, kind), "image"), clip=(0, 65535))
    assert (dataset.values == np.asarray(DEEP).ravel()).all()


def test_the_shape_settles_a_flat_or_open_input(files):
    def values(network, inputs, **options):
        ((_, dataset),) = prepare(network, inputs, {"clip": (0, 255), **options})
        return dataset.values[:].tolist()

    first, last = (x.reshape(3, -1).tolist() for x in (np.moveaxis(COLOUR, 3, 1), COLOUR))
    paths = [files.write(png(image), f"{k}.png") for k, image in enumerate(COLOUR)]
    flat = dense([(np.ones((60, 2)), [0, 0])])
    unsized = model([node("Flatten", "X")], ["n", "a", "b", "c"])
    for network, inputs in ((flat, COLOUR), (flat, paths), (unsized, paths)):
        with pytest.raises(polypath.InputError, match="--shape 4,5,3 or --shape 3,4,5"):
            values(network, inputs)
        assert values(network, inputs, shape=(3, 4, 5)) == first
        assert values(network, inputs, shape=(4, 5, 3)) == last
    assert values(model([node("Flatten", "X")], ["n", 3, "h", "w"]), paths) == first
    with pytest.raises(polypath.InputError, match="does not fit"):
        values(model([node("Flatten", "X")], [1, 3, 4, 5]), COLOUR, shape=(3, 5, 4))


def test_images_in_bytes_are_not_all_made_floats():
    images = np.full((5000, 32, 32, 3), 255, np.uint8)
    network = model([node("Flatten", "X")], [1, 3, 32, 32])
    tracemalloc.start()
    ((_, dataset),) = prepare(network, images, {"clip": (0, 1)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 2 and (dataset.values[4999] == 1).all()
