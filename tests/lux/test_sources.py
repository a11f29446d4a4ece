"""A read gives what its source holds, a write loses nothing, and a URL's secrets stay where they are."""

import http.server
import threading
import wave

import numpy as np
import pytest
from desk import Desk, exact, refuses, same
from PIL import Image

PASSWORD, KEY = "madeUpWord41", "madeUpKey97"


@pytest.fixture
def server():
    """Answers with a table of the year that the query ends in, and notes each path."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            own.asked.append(self.path)
            self.send_response(404 if "missing" in self.path else 200)
            self.end_headers()
            self.wfile.write(f"sold\n1\n{self.path[-4:]}\n".encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as own:
        own.asked, own.address = [], f"127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


def test_urls_that_differ_in_their_query_are_two_tables(host, server):
    old, new = (f"http://{server.address}/sales.csv?year={year}" for year in (2023, 2024))
    assert host.prints(f'print(sum(read_table("{old}").sold), sum(read_table("{new}").sold))') == "2024 2025"
    host.flowg("compile", "case.lux", "--emit", "fg")
    words = ["run", "case.fg", "--device", "cpu", "--allow-host", "127.0.0.1", "--source", old, "--source", new]
    assert host.flowg(*words) == "2024 2025\n"


@pytest.mark.parametrize("emitter", ["fg", "text", "dot", "spirv", "wgsl", "wasm", "onnx", "stablehlo", "triton"])
def test_no_compiled_output_holds_a_secret(host, server, emitter):
    url = f"http://reader:{PASSWORD}@{server.address}/sales.csv?token={KEY}&year=2024"
    host.write("report.lux", f'fn main(at: i32[1]) {{ i32(read_table("{url}").sold)[at] }}')
    (host.folder / "made").mkdir()
    host.flowg("compile", "report.lux", "--emit", emitter, "-o", "made/report")
    files = [path.read_bytes() for path in (host.folder / "made").rglob("*") if path.is_file()]
    assert files
    for content in [*files, host.err.encode()]:
        assert PASSWORD.encode() not in content and KEY.encode() not in content


def test_a_compiled_program_asks_for_its_url_and_never_fetches_the_shortened_one(host, server):
    url = f"http://reader:{PASSWORD}@{server.address}/sales.csv?token={KEY}&year=2024"
    host.write("report.lux", f'print(sum(read_table("{url}").sold))')
    host.flowg("compile", "report.lux", "--emit", "fg")
    server.asked.clear()
    run = ["run", "report.fg", "--device", "cpu", "--allow-host", "127.0.0.1", "--receipt", "receipt.json"]
    refuses("--source", lambda: host.flowg(*run))
    assert not server.asked
    assert host.flowg(*run, "--source", url) == "2025\n"
    assert all(secret not in host.err + host.read("receipt.json") for secret in (PASSWORD, KEY))


@pytest.mark.parametrize(
    "line", ['read_table("{}").nothing', 'read_image("{}")', 'read_table("{}&missing")', 'write("{}", [1])', '"{}" +']
)
def test_no_message_holds_a_secret(host, server, line):
    url = f"http://reader:{PASSWORD}@{server.address}/sales.csv?token={KEY}&year=2024"
    refuses("case.lux:1", lambda: host.prints(f"print({line.format(url)})"))
    assert PASSWORD not in host.err and KEY not in host.err


def test_each_reading_follows_its_own_options(host):
    host.write("due.csv", "due\n01/02/2024\n")
    both = ", ".join(f'read_table("due.csv", day_first = {flag}).due' for flag in ("true", "false"))
    assert host.prints(f"print({both})") == "[2024-02-01] [2024-01-02]"


@pytest.mark.parametrize("spelling", ["stock.csv", "./stock.csv", "link.csv"])
def test_a_read_after_a_write_never_gives_the_old_contents(host, spelling):
    host.write("stock.csv", "count\n1\n2\n")
    (host.folder / "link.csv").symlink_to("stock.csv")
    program = f'write("stock.csv", {{count: [30, 40]}})\nprint(read_table("{spelling}"))'
    refuses("is read after case.lux:1 writes it", lambda: host.prints(program))
    rewrite = f'write("stock.csv", {{count: read_table("{spelling}").count + 1}})'
    refuses("a second run would see its old contents", lambda: host.prints(rewrite, "--runs", "2"))
    host.prints(rewrite)
    assert host.read("stock.csv") == "count\n2\n3\n"


def test_no_output_replaces_what_the_program_imports(host):
    host.write("layers.lux", "fn main(x: f32[1]) { x * 2 }")
    host.flowg("compile", "layers.lux", "--emit", "fg", "-o", "net.fg")
    before = (host.folder / "net.fg").read_bytes()
    host.write("net.lux", 'import net from "net.fg"\nprint(net([1.0]))')
    refuses("net.fg", lambda: host.flowg("compile", "net.lux", "--emit", "fg"))
    refuses("net.fg", lambda: host.flowg("run", "net.lux", "--device", "cpu", "--receipt", "net.fg"))
    refuses("overwrite", lambda: host.prints('import net from "net.fg"\nwrite("net.fg", {y: net([1.0])})'))
    assert (host.folder / "net.fg").read_bytes() == before


def test_a_rewritten_file_keeps_its_mode(host):
    path = host.folder / host.write("salaries.csv", "salary\n1\n")
    path.chmod(0o600)
    host.prints('write("salaries.csv", {salary: [52000]})')
    assert (path.stat().st_mode & 0o777, path.read_text()) == (0o600, "salary\n52000\n")


def test_every_frame_is_written(host):
    program = 'state level = 0.0\nfor _ in unroll(0..2) { level += 0.1; write_frame("v.y4m", fill(level, [2, 2])) }'
    host.prints(program, "--runs", "3")
    levels = [frame[0] for frame in (host.folder / "v.y4m").read_bytes().split(b"FRAME\n")[1:]]
    np.testing.assert_allclose(levels, 16 + 21.9 * np.arange(1, 7), atol=1)


@pytest.mark.parametrize("ending", ["npy", "json", "csv"])
def test_a_copy_of_an_array_is_unchanged(host, ending):
    for x in (np.array([[1_700_000_000.25, 0.1, 1e300]]), np.array([[2**63 - 1, -(2**53) - 1, 0]])):
        np.save(host.folder / "in.npy", x)
        host.prints(f'write("copy.{ending}", read_array("in.npy"))')
        exact(host.evaluate("", f'read_array("copy.{ending}")'), x)


@pytest.mark.vulkan
def test_an_image_of_16_bits_keeps_its_levels(desk):
    levels = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    Image.fromarray(levels).save(desk.folder / "in.png")
    desk.prints('write("out.png", read_image("in.png"))')
    exact([np.asarray(Image.open(desk.folder / "out.png"))], levels)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_sound_keeps_its_samples(host, width):
    samples = np.random.default_rng(width).bytes(width * 2 * 50)
    with wave.open(str(host.folder / "in.wav"), "wb") as sound:
        sound.setparams((2, width, 8000, 0, "NONE", ""))
        sound.writeframes(samples)
    host.prints('let (samples, rate) = read_sound("in.wav")\nwrite("out.wav", samples, rate)')
    assert (host.folder / "out.wav").read_bytes().endswith(samples)


@pytest.mark.vulkan
def test_a_compiled_program_takes_other_rows_and_texts(desk):
    desk.write("days.csv", "city,sold\nOslo,1\nRome,2\n")
    lines = 'let t = read_table("days.csv")\nlet g = table.group_by(t, "city")\n'
    desk.write("report.lux", f'import table\n{lines}print(len(t), g.keys.city, g.sum(t.sold), sum(t.city == "Oslo"))')
    desk.flowg("compile", "report.lux", "--emit", "fg")
    run = ["run", "report.fg", "--device", desk.device, "--allow-read", "days.csv"]
    desk.write("days.csv", "city,sold\nRome,3000000000\nBern,5\nOslo,7\nRome,1\n")
    assert desk.flowg(*run) == "4 [Bern, Oslo, Rome] [5, 7, 3000000001] 1\n"
    desk.write("days.csv", "city,sold,note\nRome,1,new\n")
    refuses('it has a new column "note"', lambda: desk.flowg(*run))
    desk.write("days.csv", "city,sold\nRome,0.5\n")
    refuses("now has 0.5, where it had whole numbers", lambda: desk.flowg(*run))


def test_a_compiled_transform_takes_any_length(desk):
    desk.write("f.lux", "import signal\nfn main(x: f32[N]) { signal.rfft(x) }")
    desk.flowg("compile", "f.lux", "--emit", "fg")
    for length in (1, 16, 37):
        x = np.random.default_rng(length).normal(size=length).astype(np.float32)
        spectrum = np.fft.rfft(x.astype(float))
        same(desk.run("f.fg", "--input", desk.save("x.npy", x=x)), spectrum.real, spectrum.imag)


BEFORE, AFTER = "k,n,x\na,1,0.5\nb,2,1.5\n", "k,n,x\nc,2,0.5\nb,1,2.5\nb,2,4\n"


def compiled_before_the_table_changed(desk, body, table, emitter="fg"):
    desk.write("t.csv", BEFORE)
    desk.write("p.lux", f'let t = read_table("t.csv")\n{body}')
    desk.flowg("compile", "p.lux", "--emit", emitter, "-o", "made")
    desk.write("t.csv", table)
    return desk.flowg("run", "made", "--device", desk.device, "--allow-read", "t.csv")


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("body", "printed"),
    [
        ("print(len(t))", "3"),
        ('if len(t) > 2 { print("many") } else { print("few") }', "many"),
        ("print(zeros_like(t.n))", "[0, 0, 0]"),
        ("print(bincount(t.n, int(max(t.n + 1))))", "[0, 1, 2]"),
    ],
)
def test_a_compiled_program_follows_the_length_of_its_table(desk, body, printed):
    assert compiled_before_the_table_changed(desk, body, AFTER) == printed + "\n"


@pytest.mark.parametrize(
    ("body", "table", "emitter", "cause"),
    [
        ("print(texts(t.k))", AFTER, "fg", "has other texts"),
        ("print(fields(t))", BEFORE.replace("x", "y"), "fg", 'column "x"'),
        ("print(const(mean(t.x)))", BEFORE.replace("0.5", "0.7"), "fg", "constants that were computed from it"),
        ("print(ones([int(max(t.n))]))", BEFORE.replace("2", "3"), "fg", "this was 2 when"),
        ("print(unroll(0..len(t)))", AFTER, "fg", "now has the shape [3]"),
        ("print(len(t))", AFTER, "spirv", "now has the shape [3]"),
    ],
)
def test_a_compiled_program_never_gives_what_its_table_once_held(tmp_path, body, table, emitter, cause):
    desk = Desk("vulkan" if emitter == "spirv" else "cpu", tmp_path)
    refuses(cause, lambda: compiled_before_the_table_changed(desk, body, table, emitter))


def test_a_compiled_program_follows_the_shapes_of_other_files(host):
    def save(height):
        Image.new("L", (2, height)).save(host.folder / "in.png")
        np.savez(host.folder / "in.npz", a=np.ones(2, np.float32), b=np.ones(height))

    save(3)
    host.write("p.lux", 'let {a, b} = read_array("in.npz")\nprint(read_image("in.png").shape, sum(a) * len(b))')
    host.flowg("compile", "p.lux", "--emit", "fg")
    save(5)
    assert host.flowg("run", "p.fg", "--device", "cpu", "--allow-read", ".") == "(5, 2, 1) 10\n"
