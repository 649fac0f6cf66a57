"""The README's first command, run as a newcomer would."""

import re
import signal
import subprocess
from pathlib import Path

from harness import E2E
from harness.process import run, running, wait_until


def test_the_demo_tells_its_story_stays_up_when_asked_and_cleans_up_on_ctrl_c(tmp_path):
    output = tmp_path / "output"
    command = [E2E / "run", "demo", "--keep"]
    with output.open("w") as file, running(command, cwd=tmp_path, stdout=file, stderr=subprocess.STDOUT) as demo:
        wait_until(lambda: demo.poll() is not None or "tail -f" in output.read_text(), "the story", timeout=500)
        story = output.read_text()
        assert "All 60 histories match, and the old pool is empty." in story, story
        assert "The client saw 0 errors, and 0 lost writes or stale reads." in story
        blocked = story.partition("$ kubectl get lifecycleblockers")[2].partition("Resume\n")[0]
        assert "PolicyChanged" in blocked and "old (MinIO):      180 versions, 40 delete markers" in blocked

        exports = "\n".join(re.findall(r"^export .*", story, re.MULTILINE))
        played = run("bash", "-ec", f"{exports}\nkubectl get sluice\nmc ls --versions --recursive new/logs").stdout
        assert "Complete" in played and played.count(".log") == 220
        assert "█ 100%" in run("bash", "-ec", f"{exports}\nsluice status").stdout

        demo.send_signal(signal.SIGINT)
        assert demo.wait(90) == 0
    assert not Path(re.search(r"KUBECONFIG=(\S+)", story)[1]).exists()
