"""torchrun, which ends with its workers' exit code and without a traceback of its own."""

import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from skerry.common.errors import EXIT_RETRYABLE


def main() -> int:
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except SignalException:
        return EXIT_RETRYABLE
    except ChildFailedError as error:
        code = error.get_first_failure()[1].exitcode
        return code if code > 0 else 128 - code
    return 0


if __name__ == "__main__":
    sys.exit(main())
