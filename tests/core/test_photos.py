"""Images as people have them: of any size, with named classes, and radii such as 1/255."""

import json

import numpy as np
import pytest
from PIL import Image

import polypath
from polypath.data import fit, read_inputs
from polypath.data.classes import read_classes
from support import dense, run

NAMES = ("tench", "goldfish", "great white shark", "file")
SYNSETS = """n01440764 tench, Tinca tinca
n01443537 goldfish, Carassius auratus
n01484850 great white shark, white shark, man-eater
n03337140 file, file cabinet, filing cabinet
"""
# Red, green and blue win the first three classes. The last one never wins.
BY_COLOUR = dense([(np.repeat(np.eye(3, 4), 16, 0) / 16, np.zeros(4))], shape=[1, 3, 4, 4])
SIZING = {"resize": 6, "crop": 4, "clip": (0, 1)}


def noise(height, width, channels=3):
    return np.random.default_rng(height).integers(0, 256, (height, width, channels), np.uint8)


def save(files, pixels, name="photo.png"):
    Image.fromarray(pixels).save(path := files.write("", name))
    return path


@pytest.fixture
def photos(files):
    """Two of the four classes. In each image, one colour leads the others by 100 levels."""
    save(files, np.full((9, 14, 3), (50, 150, 50), np.uint8), "val/n01443537/a.png")
    save(files, np.full((20, 11, 3), (50, 50, 150), np.uint8), "val/Great_White_Shark/b.png")
    return files.folder / "val"


def triangle_weights(before, after):
    """(after, before) of a linear filter that widens as the image shrinks."""
    scale = before / after
    distances = (np.arange(before) + 0.5) - (np.arange(after)[:, None] + 0.5) * scale
    weights = np.maximum(1 - np.abs(distances) / max(scale, 1), 0)
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("size", "resized", "corner"),
    [
        ((375, 500), (256, 341), (16, 58)),  # 58.5 rounds down
        ((500, 333), (384, 256), (80, 16)),
        ((100, 134), (256, 343), (16, 60)),  # 59.5 rounds up
        ((256, 256), (256, 256), (16, 16)),
    ],
)
def test_resize_and_crop_against_a_filter_written_out(files, size, resized, corner):
    pixels, (top, left) = noise(*size), corner
    rows, columns = map(triangle_weights, size, resized)
    expected = rows @ np.moveaxis(pixels, 2, 0) @ columns.T
    source = read_inputs(save(files, pixels), resize=256, crop=224)
    values = fit(source, (1, 3, 224, 224), "net", (0, 255)).values.reshape(3, 224, 224)
    # Pillow rounds to a level after each of the two directions.
    assert np.abs(values - expected[:, top : top + 224, left : left + 224]).max() <= 1.01


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_resize_and_crop_give_torchvisions_pixels(files, interpolation):
    transforms = pytest.importorskip("torchvision.transforms")
    random, method = np.random.default_rng(0), transforms.InterpolationMode(interpolation)
    for mode, suffix in [("RGB", "jpg"), ("RGB", "png"), ("L", "jpg"), ("P", "png"), ("1", "png")]:
        for resize, crop in [(256, 224), ((40, 31), (17, 30)), (33, 32)]:
            path = files.folder / f"photo.{suffix}"
            Image.fromarray(noise(*random.integers(20, 600, 2))).convert(mode).save(path)
            resized = transforms.Resize(resize, method)(Image.open(path).convert("RGB"))
            source = read_inputs(path, resize=resize, crop=crop, interpolation=interpolation)
            assert (source.values[0] == np.asarray(transforms.CenterCrop(crop)(resized))).all()


def test_either_step_alone_and_sixteen_bits(files):
    pixels = noise(9, 12)
    path = save(files, pixels)
    assert (read_inputs(path, crop=(5, 4)).values[0] == pixels[2:7, 4:8]).all()
    doubled = read_inputs(path, resize=(18, 12), interpolation="nearest").values[0]
    assert (doubled == pixels.repeat(2, 0)).all()
    step = save(files, np.repeat(np.uint16([[0, 65535]] * 8), 4, 1))
    levels = read_inputs(step, resize=32, interpolation="bicubic").values[0, 0, :, 0].astype(int)
    assert levels[[0, -1]].tolist() == [0, 65535] and (np.diff(levels) >= 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a.png: it has 14x9 pixels, but .* --resize 256 --crop 224"),
        ({"resize": 6}, "once resized .* add --crop"),
        ({"resize": (5, 5)}, r"takes \[1, 3, 4, 4\], but each input is \[5, 5, 3\]"),
        ({"crop": 10, "limit": 1}, "a.png: it is 9 high and 14 wide, too small for --crop 10"),
        ({"resize": 20_000}, "larger than the limit"),
        ({"resize": 0}, "resize: expected a whole number"),
        ({"crop": (3, 4, 4)}, "crop: expected a whole number"),
        ({"crop": 4, "interpolation": "bicubic"}, "it needs --resize"),
        ({"resize": 4, "interpolation": "cubic"}, "expected one of bilinear"),
        (SIZING, "2 class folders, but .* has 4 classes; .* --classes"),
        (SIZING | {"classes": NAMES}, "n01443537: classes has no class .* WordNet ids"),
        (SIZING | {"classes": SYNSETS.splitlines()[:3]}, "it names 3 classes, but .* has 4"),
        (SIZING | {"target": "tench"}, "a name needs --classes"),
        (SIZING | {"target": "tenc", "classes": NAMES}, "the nearest is 'tench'"),
        (SIZING | {"labels": ["tench", "file"]}, "names need --classes"),
    ],
)
def test_nothing_is_guessed(photos, options, message):
    with pytest.raises(polypath.InputError, match=message):
        polypath.radius(BY_COLOUR, photos, **{"clip": (0, 1)} | options)


def test_arrays_are_not_resized():
    with pytest.raises(polypath.InputError, match="for image files"):
        read_inputs(noise(8, 8), crop=4)


def lines(pattern, order=range(4)):
    return "".join(pattern.format(number=k, name=NAMES[k]) + "\n" for k in order)


SHUFFLED = (2, 0, 3, 1)
CLASS_FILES = {
    "plain.txt": "\n".join(NAMES),
    "windows.txt": "\ufeff# My classes\r\n" + " \r\n".join(NAMES) + "\r\n\r\n",
    "synsets.txt": SYNSETS,
    "numbered.txt": lines("{number} {name}", SHUFFLED),
    "printed.txt": "{" + lines(" {number}: {name!r},").strip(" ,\n") + "}",
    "header.csv": "id;name\n" + lines('{number};"{name}";', SHUFFLED),
    "titled.csv": "My classes\n\nid,name\n" + lines("{number}.0,{name}").replace(" ", "\xa0"),
    "last.csv": "name,index\n" + lines("{name},{number}", SHUFFLED),
    "list.json": json.dumps(NAMES),
    "keras.json": json.dumps({k: [f"n0000000{k}", NAMES[k]] for k in SHUFFLED}),
    "class_to_idx.json": json.dumps({NAMES[k]: k for k in SHUFFLED}),
    "config.json": json.dumps({"size": 4, "id2label": {k: NAMES[k] for k in SHUFFLED}}),
}


@pytest.mark.parametrize("name", CLASS_FILES)
def test_class_names_as_people_have_them(files, name):
    classes = read_classes(files.write(CLASS_FILES[name], name))
    assert classes.shown == NAMES and classes.number_of("Great_white-shark") == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n", "no class name"),
        ("a.txt", "1 cat\n2 dog\n", "has no class 0"),
        ("a.txt", "n02119789 1 kit_fox\nn02100735 2 English_setter\n", "has no class 0"),
        ("a.txt", "0 cat\n1 dog\n1 ant\n", "a class 1 too many"),
        ("a.txt", "cat\n" + "dog " * 300, "a.txt:2: the line is too long"),
        ("a.json", '["cat",\n', "a.json:2: not JSON"),
        ("a.json", "[" * 100_000, "nested too deeply|not JSON"),
        ("a.json", '["cat", null]', "expected a class name, not None"),
        ("a.json", '{"n01440764": "tench"}', "expected a list of names"),
    ],
    ids=range(9),
)
def test_class_names_that_are_refused(files, name, content, message):
    with pytest.raises(polypath.InputError, match=message):
        read_classes(files.write(content, name))


def test_a_name_that_two_classes_share():
    classes = read_classes(["crane", "crane", "Cardigan, corgi", "cardigan", "a, b", "a, c"])
    assert classes.shown == ("crane (0)", "crane (1)", "Cardigan", "cardigan", "a, b", "a, c")
    labels = ["1", "crane (1)", "Cardigan", "cardigan", "Corgi"]
    assert list(map(classes.number_of, labels)) == [1, 1, 2, 3, 2]
    for name in ("crane", "CARDIGAN", "a"):
        with pytest.raises(ValueError, match="may be class"):
            classes.number_of(name)


def test_names_that_are_numbers(files):
    classes = ["1", "10", "2"]  # as torchvision sorts such folders
    for folder in ("2", "1"):
        save(files, noise(4, 4), f"val/{folder}/a.png")
    assert read_inputs(files.folder / "val", classes=classes).labels.tolist() == [0, 2]
    with pytest.raises(polypath.InputError, match="1 may be a class's number"):
        read_inputs(np.eye(2), files.write("label\n10\n1\n", "a.csv"), classes=classes)


@pytest.mark.parametrize(
    "content",
    [
        "file\ngreat white shark\ntench\n",
        "label\nfile\nn01484850\n0\n",
        "file,label\nc.png,tench\na.png,file\nb.png,white shark\n",
        "file;species\nc;tench, Tinca tinca\na;file\nb;great white shark\n",
        "a.png file\nc.png tench\nb.png man-eater\n",
        "file,label\na.png,3.0\nb.png,2.0\nc.png,0.0\n",
        "id,great white shark,tench,file cabinet\na,0,0,1\nb,1,0,0\nc,0,1,0\n",
    ],
)
def test_a_table_of_labels_by_name(files, content):
    for name in "abc":
        save(files, noise(4, 4), f"val/{name}.png")
    labels, classes = files.write(content, "val/labels.csv"), files.write(SYNSETS, "val/names.txt")
    source = read_inputs(files.folder / "val", labels, classes=classes)
    assert source.labels.ravel().tolist() == [3, 2, 0]


def test_names_typed_or_beside_the_values(files):
    table = files.write("x,label,y\n0.5,file,1\n0.5,Tench,0\n", "a.csv")
    typed = [(np.eye(2), labels) for labels in ("file, tench", "3,0", np.array(["file", "tench"]))]
    for inputs, labels in [(table, None), *typed]:
        assert read_inputs(inputs, labels, classes=NAMES).labels.tolist() == [3, 0]
    with pytest.raises(polypath.InputError, match=r"a.csv:2: .* names need --classes"):
        read_inputs(table)
    misspelt = files.write("label\ntenc\nfile\n", "b.csv")
    with pytest.raises(polypath.InputError, match=r"b.csv:2: classes has no class called 'tenc'"):
        read_inputs(np.eye(2), misspelt, classes=NAMES)


def test_some_classes_as_folders_in_every_measure(photos):
    options = SIZING | {"classes": SYNSETS.splitlines(), "cores": 1}
    for findings in [
        polypath.radius(BY_COLOUR, photos, precision=0.05, **options),
        polypath.input_bounds(BY_COLOUR, photos, 1 / 255, **options),
        polypath.context(BY_COLOUR, photos, "haze", prove=False, **options),
        polypath.lipschitz(BY_COLOUR, photos, target="tench", **options),
        polypath.clever(BY_COLOUR, photos, batches=3, samples=2, **options),
    ]:
        found = [(f.label, f.predicted, f.label_name, f.predicted_name) for f in findings]
        assert found == [(k, k, NAMES[k], NAMES[k]) for k in (2, 1)]


def test_the_commands_take_fractions_and_show_names(files, photos):
    common = [files.write(BY_COLOUR), "--inputs", photos, "--clip", 0, "255/255", "--resize", 6]
    common += ["--crop", "4x4", "--classes", files.write(SYNSETS, "names.txt")]
    held = run("radius", *common, "--epsilon", "49/255", "--std", "1/2", "--json")
    for finding in map(json.loads, held.stdout.splitlines()):
        assert (finding["epsilon"], finding["verdict"]) == (49 / 255, "certified")
    assert finding["label_name"] == "goldfish"
    lost = run("radius", *common, "--epsilon", "51/255", "--target", "tench").stdout
    assert "against class tench" in lost and lost.count("taken for tench") == 2
    assert "great white shark  attacked" in lost
    bounds = run("bounds", *common, "--epsilon", "1/255", "--labels", "file,file").stdout
    assert "misclassified as goldfish" in bounds and "Y_2     great white shark" in bounds
    refused = run("lipschitz", *common, "--epsilon", "1/0")
    assert refused.returncode == 2 and "such as 0.03 or 8/255" in refused.stderr


def test_the_report_names_a_class_that_has_no_folder(files, photos):
    pytest.importorskip("matplotlib")
    options = SIZING | {"classes": SYNSETS.splitlines(), "target": 0}
    findings = polypath.certify(BY_COLOUR, photos, 0.3, **options)
    polypath.write_report(page := files.folder / "report.html", findings)
    assert 'alt="taken for tench"' in page.read_text("utf-8")
