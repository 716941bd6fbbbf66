"""A `Compose` gives the same values, layout and draws with the fast paths as without them."""

import cProfile
import functools
import io
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from rpcloader.fast import resize, switch, tables
from tests.fast.pictures import MEAN, STD, described, encoded, noise


def outcome(pipeline, image):
    torch.manual_seed(0)
    random.seed(0)
    try:
        result = described(pipeline(image))
    except Exception as error:
        result = type(error), str(error)
    return result, torch.get_rng_state().tolist(), random.getstate()


def assert_as_written(pipeline, make_image):
    with switch.suspended():
        expected = outcome(pipeline, make_image())
    # A table's first image is made by the library, to prove it.
    assert [outcome(pipeline, make_image()) for _ in range(2)] == [expected] * 2
    assert switch.is_on(resize.PATH) and switch.is_on(tables.PATH)


def steps_of(library):
    side = st.integers(1, 120)
    kind = st.sampled_from([Image.BILINEAR, Image.BICUBIC, Image.NEAREST])
    return st.one_of(
        st.builds(library.RandomResizedCrop, side, interpolation=kind),
        st.builds(library.Resize, side | st.tuples(side, side), interpolation=kind),
        st.builds(library.CenterCrop, side),
        st.builds(library.RandomCrop, side, padding=st.sampled_from([None, 4])),
        st.builds(library.RandomHorizontalFlip, st.just(0.8)),
        st.builds(library.RandomVerticalFlip, st.just(0.8)),
        st.builds(library.RandomInvert),
    )


TAILS = {
    v1: [
        [],
        [v1.ToTensor()],
        [v1.ToTensor(), v1.Normalize(MEAN, STD)],
        [v1.ToTensor(), v1.Normalize(torch.tensor([0.5]), 0.2, inplace=True), v1.RandomErasing(1)],
        [v1.PILToTensor()],
        [v1.PILToTensor(), v1.ConvertImageDtype(torch.float64)],
    ],
    v2: [
        [v2.ToImage()],
        [v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True), v2.Normalize([0.4], [0.3])],
        [
            v2.PILToTensor(),
            v2.ToDtype(torch.float, True),
            v2.Normalize(MEAN, STD),
            v2.ToPureTensor(),
        ],
    ],
}


@pytest.mark.parametrize("library", [v1, v2])
def test_any_pipeline_of_the_known_steps(fast_paths, kernel_calls, library):
    @settings(max_examples=150)
    @given(
        steps=st.lists(steps_of(library), min_size=1, max_size=4),
        tail=st.sampled_from(TAILS[library]),
        size=st.tuples(st.integers(60, 200), st.integers(60, 200)),
        mode=st.sampled_from(["RGB", "RGB", "L", "RGBA"]),
    )
    def check(steps, tail, size, mode):
        assert_as_written(library.Compose(steps + tail), lambda: noise(size, mode))

    check()
    assert kernel_calls["down"] > 100 and kernel_calls["look_up"] > 30


def recipe(*tail):
    return v1.Compose([v1.RandomResizedCrop(64), v1.RandomHorizontalFlip(), *tail])


def test_a_damaged_file_raises_after_the_same_draws(fast_paths):
    data = encoded(noise((200, 150)))[:-3000]
    assert_as_written(recipe(v1.ToTensor()), lambda: Image.open(io.BytesIO(data)))


def test_the_users_code_sees_only_pillows_own_images(fast_paths):
    seen = []

    class Flip(v1.RandomHorizontalFlip):
        def forward(self, image):
            seen.append(type(image))
            return image

    hooked = v1.CenterCrop(50)
    hooked.register_forward_hook(
        lambda _, inputs, output: seen.extend(map(type, (*inputs, output)))
    )
    image = noise((200, 150))
    seen.append(type(recipe(Flip(), v1.Resize(60), hooked)(image)))
    assert seen == [Image.Image] * 4
    assert v1.Compose([v1.Resize(150)])(image) is image


def test_a_change_to_normalize_takes_effect(fast_paths, kernel_calls):
    normalize = v1.Normalize(torch.tensor(MEAN), list(STD))
    pipeline = recipe(v1.ToTensor(), normalize)
    for change in (int, lambda: normalize.mean.add_(0.1), lambda: normalize.std.reverse()):
        change()
        assert_as_written(pipeline, lambda: noise((200, 150)))
    assert kernel_calls["look_up"] == 6


def test_a_mean_for_each_pixel_is_no_table(fast_paths, kernel_calls):
    normalize = v1.Normalize(torch.rand(3, 2, 128), STD)
    assert_as_written(v1.Compose([v1.ToTensor(), normalize]), lambda: noise((128, 2)))
    assert not kernel_calls["look_up"]


def test_a_patched_function_runs_as_written(fast_paths, kernel_calls, monkeypatch):
    own = v1.functional.normalize
    monkeypatch.setattr(v1.functional, "normalize", lambda *args: own(*args) + torch.rand(1))
    assert_as_written(recipe(v1.ToTensor(), v1.Normalize(MEAN, STD)), lambda: noise((200, 150)))
    assert not kernel_calls["look_up"]


@pytest.mark.parametrize(
    "library, owner, name",
    [
        (v1, v1.functional, "hflip"),
        (v1, v1.functional, "normalize"),
        (v1, v1.Normalize, "forward"),
        (v2, v2.Transform, "forward"),
    ],
)
def test_a_patch_made_after_the_first_samples_takes_effect(
    fast_paths, monkeypatch, library, owner, name
):
    steps = [library.Resize(64), library.RandomHorizontalFlip(1), library.PILToTensor()]
    steps += [library.ConvertImageDtype(torch.float32), library.Normalize(MEAN, STD)]
    assert_as_written(library.Compose(steps), lambda: noise((200, 150)))
    own = getattr(owner, name)

    @functools.wraps(own)
    def patch(*args):
        random.random()
        assert not any(type(each).__name__ == "PlannedImage" for each in args)
        return own(*args)

    monkeypatch.setattr(owner, name, patch)
    assert_as_written(library.Compose(steps), lambda: noise((200, 150)))


def test_a_function_mode_sees_every_step(fast_paths):
    class Brighter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result + 1 if func is torch.Tensor.div else result

    assert_as_written(recipe(v1.ToTensor()), lambda: noise((200, 150)))
    with Brighter():
        assert_as_written(recipe(v1.ToTensor()), lambda: noise((200, 150)))


def test_a_dataset_may_profile_itself(fast_paths):
    with cProfile.Profile():
        assert_as_written(recipe(v1.ToTensor()), lambda: noise((200, 150)))


def test_a_table_that_differs_is_switched_off(fast_paths, monkeypatch, caplog):
    own = tables._fill

    def spoiled(*args):
        table = own(*args)
        table.values[1, 100] = 0
        return table

    monkeypatch.setattr(tables, "_fill", spoiled)
    pipeline, image = v1.Compose([v1.ToTensor()]), noise((100, 100))
    for _ in range(2):
        assert described(pipeline(image)) == described(v1.ToTensor()(image))
    assert len(caplog.records) == 1 and "ToTensor and Normalize is switched off" in caplog.text


@pytest.mark.libraries
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("prefetcher", [True, False])
def test_timms_transforms(fast_paths, kernel_calls, training, prefetcher):
    from timm.data import create_transform

    options = {"is_training": training, "use_prefetcher": prefetcher, "interpolation": "bicubic"}
    assert_as_written(create_transform(96, **options), lambda: noise((200, 150)))
    assert kernel_calls["down"] and kernel_calls["look_up"]
