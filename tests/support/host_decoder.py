"""A pytest plugin for the emulated Arm CPUs, which have no llama.cpp. The host's Python decodes weights for them."""

import os
import pickle
import subprocess
import sys

from manyslot.native.runtime import decoding

own_decode = decoding.decode


def decode_on_host(content, kind):
    if kind.name == "F32":
        return own_decode(content, kind)
    command, question = [os.environ["HOST_PYTHON"], __file__], pickle.dumps((content, kind))
    return pickle.loads(subprocess.check_output(command, input=question, env={"PYTHONPATH": "src"}))


if __name__ == "__main__":
    pickle.dump(own_decode(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
else:
    decoding.decode = decode_on_host
