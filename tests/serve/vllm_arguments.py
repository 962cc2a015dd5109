"""Puts `vllm serve` commands through vLLM's parser and the checks of its configuration, and starts no engine.

It reads a JSON list of commands, each a list of words. Its last line has each one's error or null, and vLLM's flags.
"""

import json
import os
import sys
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser


def error_of(words):
    start = words.index("vllm")
    variables = dict(word.split("=", 1) for word in words[:start])
    try:
        with mock.patch.dict(os.environ, variables):
            arguments = parser.parse_args(words[start + 1 :])
            serve.validate(arguments)
            arguments.model = arguments.model_tag
            AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except (Exception, SystemExit) as error:
        return repr(error)
    return None


parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve_parser = serve.subparser_init(parser.add_subparsers(dest="subparser"))
errors = [error_of(words) for words in json.load(sys.stdin)]
flags = [flag for flag in serve_parser._option_string_actions if flag.startswith("--")]
print(json.dumps({"errors": errors, "flags": flags}))
