from tests.surface import FILES, today

for file in FILES:
    file.write_text(today(file), encoding="utf-8")
