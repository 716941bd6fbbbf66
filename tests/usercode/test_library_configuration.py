"""Programs that keep their settings in a library get the batches of torch's workers."""

import pytest

from tests.scripts import output_of, write_files

pytestmark = pytest.mark.libraries

COMPARE = """
    import logging, sys
    from torch.utils.data import DataLoader
    from rpcloader import RemoteDataLoader

    logging.getLogger("rpcloader").setLevel("WARNING")  # absl and Hydra show INFO.
    NODE, loaders = sys.argv.pop(1), {}

    def compare(look):
        ours = loaders.setdefault(look, RemoteDataLoader([0], collate_fn=look, workers=NODE))
        [theirs] = DataLoader([0], collate_fn=look, num_workers=1)
        assert list(ours) == [theirs], (list(ours), theirs)
        print(theirs)
"""


@pytest.fixture
def printed_by(node, tmp_path):
    def run(script, **modules):
        files = {f"{name}.py": text for name, text in modules.items()}
        write_files(tmp_path, {"comparing.py": COMPARE, **files})
        return output_of(tmp_path, script, node).splitlines()

    return run


def test_absls_flags_of_the_script_and_of_its_modules(printed_by):
    crops = """
        from absl import flags

        FLAGS = flags.FLAGS
        flags.DEFINE_integer("size", 8, "", lower_bound=1)
        FLIP = flags.DEFINE_boolean("flip", False, "")

        def look(_):
            import late
            return FLAGS.size, FLIP.value, FLAGS.names, late.AT_IMPORT
    """
    script = """
        from absl import app, flags
        from comparing import compare
        import crops

        FLAGS = flags.FLAGS
        flags.DEFINE_list("names", [], "")
        SCALE = flags.DEFINE_float("scale", 1, "")

        def look(_):
            return FLAGS.size, SCALE.value

        def main(_):
            compare(crops.look)
            compare(look)
            FLAGS.size = 8
            compare(look)

        app.run(main, ["train", "--size=32", "--flip", "--names=a,b", "--scale=2"])
    """
    late = "from absl import flags\nAT_IMPORT = flags.FLAGS.scale"
    expected = ["(32, True, ['a', 'b'], 2.0)", "(32, 2.0)", "(8, 2.0)"]
    assert printed_by(script, crops=crops, late=late) == expected


def test_gins_bindings_references_macros_and_constants(printed_by):
    crops = """
        import gin

        gin.constant("crops.PAD", 4)

        @gin.configurable
        class Blur:
            def __init__(self, radius=0):
                self.radius = radius

        @gin.configurable
        def crop(size=8, pad=0, steps=(), rounding=None):
            return size, pad, [step.radius for step in steps], rounding and rounding(1.5)

        def look(_):
            return crop()
    """
    script = """
        import gin
        from comparing import compare
        import crops

        def halve(x):
            return x / 2

        @gin.configurable
        def look(_, level=0):
            return level

        gin.external_configurable(halve)
        gin.constant("LEVEL", 5)
        gin.parse_config([
            "SIZE = 32", "crop.size = %SIZE", "crop.pad = %PAD", "crop.rounding = @halve",
            "crop.steps = [@Blur(), @wide/Blur()]", "wide/Blur.radius = 9", "look.level = %LEVEL",
        ])
        gin.finalize()
        compare(crops.look)
        compare(look)
        gin.clear_config()
        compare(crops.look)
    """
    expected = ["(32, 4, [0, 9], 0.75)", "5", "(8, 0, [], None)"]
    assert printed_by(script, crops=crops) == expected


def test_hydras_original_folder_and_its_interpolations(printed_by, tmp_path):
    script = """
        import sys
        import hydra
        from comparing import compare

        @hydra.main(version_base=None)
        def main(cfg):
            compare(lambda _: (hydra.utils.to_absolute_path("data"), cfg.name))

        sys.argv += ["hydra.job.chdir=true", "hydra.run.dir=run", "+name=${hydra:job.name}"]
        main()
    """
    assert printed_by(script) == [repr((str(tmp_path / "data"), "train"))]


def test_the_switches_of_monai_opencv_and_datasets(printed_by):
    script = """
        import cv2, datasets, monai, numpy as np
        from comparing import compare

        def look(_):
            image = monai.transforms.Flip(0)(np.ones((1, 2, 2)))
            return type(image).__name__, cv2.useOptimized(), datasets.is_caching_enabled()

        monai.data.set_track_meta(False)
        cv2.setUseOptimized(False)
        datasets.disable_caching()
        compare(look)
    """
    assert printed_by(script) == ["('Tensor', False, False)"]
