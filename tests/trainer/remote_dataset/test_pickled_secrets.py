"""A pickled handle, loader or pool holds none of its process's settings."""

import multiprocessing
import os
import pickle
import sys

import pytest

from rpcloader import RemoteDataLoader, RemoteDataset, RpcLoaderError, WorkerPool
from rpcloader.net import pool_options
from rpcloader.net.pool_options import PoolOptions
from tests.scripts import output_of


def secret(kind):
    """Computed, as this file's source is in the pickles."""
    return f"{kind}-{os.getpid()}-hush"


def make():
    return [(os.getenv("T_KEY"), os.getenv("T_GIVEN"), sys.argv[-1])]


def test_the_process_that_unpickles_supplies_the_variables_and_argv(node, monkeypatch):
    monkeypatch.setenv("T_KEY", secret("named"))
    monkeypatch.setenv("T_" + secret("").split("-")[1], secret("unused"))
    monkeypatch.setattr(sys, "argv", ["train.py", secret("argument")])
    with WorkerPool(node, env={"T_GIVEN": secret("given")}) as pool:
        handle = RemoteDataset(pool, make)
        joined = RemoteDataset(pool, lambda inner: inner, handle)
        loader = RemoteDataLoader(joined, collate_fn=list)
        assert list(loader) == [[(secret("named"), secret("given"), secret("argument"))]]
        pickled = pickle.dumps((handle, loader))
    assert secret("").encode() not in pickled
    monkeypatch.setenv("T_KEY", "later")
    sys.argv[-1] = "--later"
    handle, loader = pickle.loads(pickled)
    assert [[handle[0]]] == list(loader) == [[("later", secret("given"), "--later")]]
    assert secret("").encode() not in pickle.dumps(handle)


def test_another_process_must_set_what_the_pools_env_gave(node, monkeypatch):
    with WorkerPool(node, env={"T_GIVEN": "first"}) as pool:
        pickled = pickle.dumps(RemoteDataset(pool, make))
    monkeypatch.setattr(pool_options, "_env_tokens", {})
    handle = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    with pytest.raises(RpcLoaderError, match=r"T_GIVEN in `env`.*Set that"):
        handle[0]
    monkeypatch.setenv("T_GIVEN", "second")
    assert handle[0][1] == "second"


def test_a_spawned_child_gets_the_dataset_as_it_was_built(node, monkeypatch):
    monkeypatch.setenv("T_KEY", "first")
    with WorkerPool(node, env={"T_GIVEN": "given"}) as pool, monkeypatch.context() as patch:
        handle = RemoteDataset(pool, make)
        patch.setattr(multiprocessing.context, "get_spawning_popen", object)
        pickled = pickle.dumps(handle)
    monkeypatch.setenv("T_KEY", "second")
    assert pickle.loads(pickled)[0][:2] == ("first", "given")


def test_an_old_pickles_default_is_not_taken_for_a_wish_not_to_encrypt(key_file):
    chosen = PoolOptions(key_file, encrypt=False)
    assert pickle.loads(pickle.dumps(chosen)).encrypt is False
    del vars(chosen)["per_node"]
    assert pickle.loads(pickle.dumps(chosen)).encrypt is None


@pytest.mark.libraries
def test_parsed_flags_stay_out_too(node, tmp_path):
    script = """
        import pickle, sys
        from absl import flags
        from rpcloader import RemoteDataset

        FLAGS = flags.FLAGS
        flags.DEFINE_string("token", "", "")
        FLAGS(["train", "--token=hush"])
        pickled = pickle.dumps(RemoteDataset(sys.argv[1], lambda: [FLAGS.token]))
        FLAGS.token = "later"
        print(b"hush" in pickled, pickle.loads(pickled)[0])
    """
    assert output_of(tmp_path, script, node) == "False later\n"
