import numpy as np
import pytest
from PIL import Image

from recipemgr.adapters.torchvision import load_classifier
from recipemgr.errors import UserError
from recipemgr.tasks.images.data.decoding import read_image
from tests.tasks.images.runs import album, short


def grey(path, **options):
    return np.asarray(read_image(path, **options))[..., 0]


@pytest.mark.parametrize(
    ("name", "dtype", "high", "white_level"),
    [
        ("a.tif", "float32", 1, None),
        ("a.tif", "float32", 1, 4095),
        ("a.tif", "int32", 255, 255),
        ("a.tif", ">u2", 4095, 4095),
        ("a.png", "uint16", 65535, None),
    ],
)
def test_a_deep_ramp_runs_from_black_to_white(name, dtype, high, white_level, tmp_path):
    Image.fromarray(np.linspace([0], [high], 256).astype(dtype)).save(tmp_path / name)
    found = grey(tmp_path / name, white_level=white_level)
    np.testing.assert_allclose(found[:, 0], np.arange(256), atol=1)


@pytest.mark.parametrize(("dtype", "low", "high"), [("float32", 0, 255), ("int32", -1000, 3000)])
def test_values_with_no_known_white_are_refused(dtype, low, high, tmp_path):
    Image.fromarray(np.array([[low, high]], dtype)).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match=f"a.tif: its values run from {low} to {high}"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("unit", [np.uint8(1), np.uint16(257)])
def test_a_grey_tiff_on_its_side_comes_upright(unit, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(24, 40), dtype=np.uint8)
    Image.fromarray(pixels * unit).save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert np.array_equal(grey(tmp_path / "a.tif"), np.rot90(pixels, -1))


def test_white_may_be_zero_or_transparent_in_16_bits(tmp_path):
    image = Image.fromarray(np.array([[0, 257 * 55, 65535]], np.uint16))
    image.save(tmp_path / "a.tif", tiffinfo={262: 0})
    image.save(tmp_path / "a.png", transparency=257 * 55)
    assert grey(tmp_path / "a.tif").tolist() == [[255, 200, 0]]
    assert grey(tmp_path / "a.png").tolist() == [[0, 255, 255]]


def scans(root, dim, bright):
    for name, level in (("a", dim), ("b", bright)):
        (root / name).mkdir(parents=True)
        for number in range(5):
            pixels = np.full((8, 8), level, np.uint16)
            pixels[0, 0] = number
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


@pytest.mark.parametrize(("dim", "bright", "white"), [(200, 4000, 4095), (4000, 5000, 65535)])
def test_a_dataset_has_one_white_level(dim, bright, white, tmp_path):
    short(dataset_path=scans(tmp_path / "scans", dim, bright), output_dir=tmp_path / "run")
    found = load_classifier(tmp_path / "run")
    images, _ = next(iter(found.loader()))
    steps = found.preprocessing
    pixels = 255 * (images[:, 0, -1, -1] * steps.rgb_std[0] + steps.rgb_mean[0])
    assert pixels.round().tolist() == [round(255 * level / white) for level in (dim, bright)]


def test_a_dark_16_bit_image_among_others_stays_dark(tmp_path):
    Image.fromarray(np.full((8, 8), 2570, np.uint16)).save(album(tmp_path / "a") / "dark" / "x.png")
    short(dataset_path=tmp_path / "a", output_dir=tmp_path / "run", workers=0)
    assert load_classifier(tmp_path / "run").preprocessing.white_level is None


def test_12_bits_of_colour_in_16_are_refused(tmp_path):
    write = pytest.importorskip("cv2").imwrite
    for path in scans(tmp_path, 200, 4000).glob("b/*.png"):
        write(str(path), np.full((8, 8, 3), 4000 + int(path.stem), np.uint16))
    with pytest.raises(UserError, match="white is 4,095 in these images"):
        short(dataset_path=tmp_path)


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    Image.new("RGB", (1600, 800), "red").save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg").size == (1600, 800)
    assert read_image(tmp_path / "a.jpg", least_side=150).size == (400, 200)
