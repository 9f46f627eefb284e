import subprocess
import sys


def test_importing_opwatch_imports_no_trainer():
    code = (
        "import sys, opwatch, opwatch.integrations\n"
        "print({'transformers', 'accelerate', 'lightning', 'pytorch_lightning'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
