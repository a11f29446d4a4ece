"""Speech through the server, against `flowg transcribe` on the reference interpreter."""

import html
import re
import zlib

import openai
import pytest
from command import ROOT, flowg
from server import serving
from tiny_encoders import WORDS, chirps, write_whisper

SOUND = chirps(2.6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    write_whisper(folder / "whisper")
    write_whisper(folder / "odd", word="<b>&ĊĊ-->{}", translates=False)
    (folder / "s.wav").write_bytes(SOUND)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder / "whisper", str(folder / "odd"), "--device", "cpu") as server:
        yield server


def reference(folder, *flags, sound="s.wav"):
    return flowg("transcribe", folder / "whisper", folder / sound, "--device", "ref", *flags)


def transcribe(server, sound=SOUND, model="whisper", **options):
    return server.client.audio.transcriptions.create(model=model, file=("s.wav", sound), **options)


def test_the_words_are_the_interpreters(server, folder):
    expected = reference(folder)
    answer = transcribe(server, temperature=0)
    assert (answer.text + "\n", answer.usage.type, answer.usage.seconds) == (expected, "duration", 3)
    assert transcribe(server, response_format="text") == expected
    *deltas, done = transcribe(server, stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"} and done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text == answer.text
    mp3 = ROOT / "fixtures/files/tone.mp3"
    assert transcribe(server, mp3.read_bytes(), response_format="text") == reference(folder, sound=mp3)


def test_a_language_a_prompt_and_translation_are_heeded(server, folder):
    answers = {
        ("--language", "de"): transcribe(server, language="de"),
        ("--language", "en"): transcribe(server, language="en"),
        ("--prompt", "Ann"): transcribe(server, prompt="Ann"),
        ("--translate",): server.client.audio.translations.create(model="whisper", file=("s.wav", SOUND)),
    }
    assert len({answer.text for answer in answers.values()}) == len(answers)
    for flags, answer in answers.items():
        assert answer.text + "\n" == reference(folder, *flags)


def test_each_timed_format_has_the_interpreters_phrases(server, folder):
    phrases = [line.split("\t") for line in reference(folder, "--timestamps", "--language", "de").splitlines()]
    assert len(phrases) > 2
    verbose = transcribe(server, language="de", response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.duration, verbose.language) == (2.6, "de")
    assert [[f"{one.start:.2f}", f"{one.end:.2f}", one.text.strip()] for one in verbose.segments] == phrases
    for one in verbose.segments:
        assert one.text == "".join(f" w{token}" for token in one.tokens if token < WORDS)
        window = "".join(other.text for other in verbose.segments if other.seek == one.seek).strip().encode()
        assert one.compression_ratio == pytest.approx(len(window) / len(zlib.compress(window)), rel=0.15)

    cues = [f"00:00:0{start}0 --> 00:00:0{end}0\n{text}\n\n" for start, end, text in phrases]
    assert transcribe(server, language="de", response_format="vtt") == "WEBVTT\n\n" + "".join(cues)
    numbered = "".join(f"{number}\n{cue.replace('.', ',')}" for number, cue in enumerate(cues, 1))
    assert transcribe(server, language="de", response_format="srt") == numbered


def test_words_stay_words_in_subtitles(server):
    segments = transcribe(server, model="odd", response_format="verbose_json").segments
    assert "<b>&\n\n-->" in segments[0].text
    vtt, srt = (transcribe(server, model="odd", response_format=format) for format in ("vtt", "srt"))
    assert vtt.count("-->") == srt.count("-->") == srt.count("\n\n") == len(segments) and "<" not in vtt
    lines = re.findall(r"-->.*\n(.*)\n\n", vtt)
    assert [html.unescape(line) for line in lines] == [" ".join(one.text.split()) for one in segments]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"sound": b"no sound"}, "file"),
        ({"sound": b"", "stream": True}, "file"),
        ({"temperature": 0.5}, "temperature"),
        ({"language": "xx"}, "language"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include"),
        ({"extra_body": {"beam_size": 5}}, "beam_size"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(server, options, param):
    with pytest.raises(openai.BadRequestError) as refused:
        transcribe(server, **options)
    assert refused.value.param == param


def test_other_refusals_name_their_cause(server):
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        server.client.audio.translations.create(model="odd", file=("s.wav", SOUND))
    with pytest.raises(openai.NotFoundError):
        transcribe(server, model="whisper-1")
    for kind, body in {"application/json": b"{}", "multipart/form-data; boundary=x": b"--x\r\nContent-Dis"}.items():
        status, answer = server.ask("/v1/audio/transcriptions", body, **{"Content-Type": kind})
        assert status == 400 and "multipart/form-data" in answer["error"]["message"]
