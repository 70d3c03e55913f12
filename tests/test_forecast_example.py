import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "forecast_co2.py"


def test_it_beats_the_seasonal_forecast_and_resumes(tmp_path, capsys):
    main = runpy.run_path(str(EXAMPLE))["main"]
    main(tmp_path, epochs=20)
    report = capsys.readouterr().out
    error, baseline = map(float, re.findall(r"([\d.]+) ppm", report))
    assert error < baseline
    assert {path.name for path in tmp_path.glob("*.png")} == {"forecast.png", "history.png"}

    saved = (tmp_path / "run.safetensors").stat().st_mtime_ns
    main(tmp_path, epochs=20)
    assert capsys.readouterr().out == report
    assert (tmp_path / "run.safetensors").stat().st_mtime_ns == saved
