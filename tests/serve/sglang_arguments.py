"""Runs in SGLang's Python. Reads lists of arguments as JSON, and prints whether its parser accepts each."""

import argparse
import json
import sys

from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs


def is_accepted(parser, arguments):
    try:
        parser.parse_args(arguments)
    except SystemExit:
        return False
    return True


load_plugins()
parser = argparse.ArgumentParser(allow_abbrev=False, usage="")
ServerArgs.add_cli_args(parser)
print(json.dumps([is_accepted(parser, arguments) for arguments in json.load(sys.stdin)]))
