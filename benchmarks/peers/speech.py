"""The time to transcribe 30 s of speech, from its samples to its text, each engine in its process.

    python benchmarks/peers/speech.py fxlathe:openai/whisper-tiny faster-whisper:openai/whisper-tiny

The program espeak-ng speaks. All engines are greedy, are told the language, write no timestamps and
extract their own features inside the time. "fxlathe" is `fxlathe.generate` in int8, and
"faster-whisper" CTranslate2's int8, converted by its own converter.
"""

import statistics
import subprocess
import tempfile

import workers

MODULES = dict.fromkeys(("fxlathe", "eager", "eager-bf16"), "pytorch_speech")
MODULES["faster-whisper"] = "faster_whisper_speech"
TEXT = (
    "Good morning, and welcome to the workshop. Today we are going to make a small wooden bowl. "
    "First, choose a piece of wood that is dry and has no cracks. Put on your glasses before you "
    "start the machine. Hold the tool with both hands, and move it slowly from left to right. When "
    "the shape looks good, stop the motor and clean the table. Next week we will learn how to "
    "finish the surface with oil. Please bring an old cloth and a brush."
)


def main() -> None:
    arguments = workers.parser_for(__doc__, MODULES, ["speech"]).parse_args()
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "152", "-w", file.name, TEXT], check=True)

        def transcribe(worker: workers.Worker, _: str) -> dict:
            return worker.call("transcribe", file.name, 3)

        with workers.warmed(MODULES, arguments, transcribe) as team:
            samples = workers.take_turns(team, arguments, transcribe)["speech"]
    for label, (first, *_) in samples.items():
        print(f"\n{label}, on {first['duration']:.1f} s:{first['text']}")
    times = {
        label: [statistics.median(each["seconds"]) * 1e3 for each in rounds]
        for label, rounds in samples.items()
    }
    workers.print_table("ms", times, is_rate=False, leaders=arguments.leaders)


if __name__ == "__main__":
    main()
