"""Every ordinary spelling of an event file gives one graph, and a bad row is named by its line."""

import gzip
import random
import sys
from datetime import datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet
import pytest

from slimstep.temporal import read_events

START = 1_704_153_600  # 2 January 2024
ROWS = [
    (1, 2, START, 0.5),
    (10, 1, START + 3_725, -2.0),
    (2, 2, START + 90_000, 1.25),
    (2, 10, START + 90_000, 0.0),
    (3, 1, START + 2_000_000, 7.0),
]
EXPECTED = [(str(s), str(d), t, [x]) for s, d, t, x in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(text, name="events.txt", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_events(tmp_path / name, **options)

    return read


def listed(events):
    ends = [[events.names[node] for node in it] for it in (events.sources, events.destinations)]
    return list(zip(*ends, events.times.tolist(), events.features.tolist(), strict=True))


def spelled(row="{s},{d},{t},{x}", before="", end="\n", rows=ROWS):
    def line(s, d, t, x):
        utc = datetime.fromtimestamp(t, timezone.utc)
        east = utc.astimezone(timezone(timedelta(hours=2)))
        comma = str(x).replace(".", ",")
        return (
            row.format(s=s, d=d, t=t, x=x, utc=utc, east=east, comma=comma, days=25569 + t / 86400)
            + end
        )

    return before + "".join(line(*it) for it in rows)


HEADER = "source,destination,time,amount\n"
SPELLINGS = {
    "no header": spelled(),
    "header": spelled(before=HEADER),
    "byte order mark and CRLF": spelled(before="\ufeff" + HEADER, end="\r\n"),
    "CR": spelled(end="\r"),
    "semicolons and decimal commas": spelled("{s};{d};{t};{comma}", "sep=;\nFrom;To;Time;Sum\n"),
    "tabs": spelled("{s}\t{d}\t{t}\t{x}"),
    "aligned with spaces": spelled("  {s:<4} {d:<4}\t{t} {x} "),
    "spaces after commas": spelled("{s}, {d}, {t}, {x}", "src, dst, ts, amount\n"),
    "quotes": spelled('"{s}","{d}","{t}","{x}"'),
    "blank rows and cells": spelled("{s},{d},{t},{x},,", "\n,,,\n" + HEADER, end="\n,,,,,\n"),
    "comments": spelled("{s} {d} {t} {x}", '% sym "x\n% 5 4 4\n', end="\n# 1 2 3 4\n"),
    "a header in a comment": spelled("{t} {d} {s} {x}", "# Data\n# Time ToNodeId FromNodeId w\n"),
    "titles": spelled(before="Payments, 2024\nExported on 3 March 2024\n\n" + HEADER),
    "a title and no header": spelled("{s} {d} {t} {x}", "Messages of 2024\n"),
    "a repeated header": spelled(before=HEADER, end="\n" + HEADER),
    "columns in another order": spelled(
        "{x},{t},{d},{s}", "amount,Timestamp,target_id,Source ID\n"
    ),
    "an index and a note": spelled("9,{s},{d},{t},{x},hi", "," + HEADER[:-1] + ",note\n"),
    "the weight before the time": spelled("{s} {d} {x} {t}"),
    "ids as floats": spelled("{s}.0,{d},{t}.0,{x}"),
    "milliseconds": spelled("{s},{d},{t}000,{x}"),
    "grouped digits": spelled('{s},{d},"{t:,}",{x}'),
    "ISO": spelled("{s},{d},{utc:%Y-%m-%dT%H:%M:%SZ},{x}"),
    "an offset": spelled("{s},{d},{east},{x}"),
    "a date among spaces": spelled("{s} {d} {east:%Y-%m-%d %H:%M:%S %z} {x}"),
    "the date first": spelled("{utc:%Y/%m/%d %H:%M:%S},{s},{d},{x}"),
    "date and time apart": spelled("{s},{d},{utc:%F,%T},{x}", "from,to,date,time,x\n"),
    "the day first": spelled("{s};{d};{utc:%d.%m.%Y %T};{x}"),
    "the month first": spelled("{s},{d},{utc:%m/%d/%Y %I:%M:%S %p},{x}"),
    "month names": spelled('{s},{d},"{utc:%b %d, %Y %T} UTC",{x}'),
    "a spreadsheet's days": spelled("{s},{d},{days},{x}", "from,to,date,x\n"),
    "two rows of header": spelled(before="Who,,,What\n" + HEADER),
    "an empty column": spelled("{s},,{d},{t},{x}", "source,,destination,time,x\n"),
    "a comment about the columns": spelled("{d} {s} {t} {x}", "# Columns: dst src time w\n"),
    "prose in a comment": spelled("{s} {d} {t} {x}", "# Sent from one user to another\n"),
    "R's row numbers": '"src" "dst" "t" "x"\n'
    + "".join(f'"{i}" {s} {d} {t} {x}\n' for i, (s, d, t, x) in enumerate(ROWS, 1)),
    "a title shaped as an event": spelled("{s} {d} {t} {x}", "All messages of 2024\n"),
    "pandas' numbered header": spelled(before="0,1,2,3\n"),
    "a numbered feature": spelled(before="u,i,ts,0\n"),
    "JavaScript's dates": spelled("{s},{d},{east:%a %b %d %Y %T GMT%z} (Cairo),{x}"),
    "another column called source": spelled("web,{s},{d},{t},{x}", "source,sender,recipient,t,x\n"),
    "a date of digits and a clock": spelled("{s},{d},{utc:%Y%m%d,%T},{x}", "from,to,date,time,x\n"),
    "a note of two lines": spelled('{s},{d},{t},{x},"a, b\nc"', HEADER[:-1] + ",note\n"),
    "digits alone": spelled("{s},{d},{utc:%Y%m%d%H%M%S},{x}"),
    "UTF-16": spelled("{s}\t{d}\t{t}\t{x}", end="\r\n").encode("utf-16"),
    "ids with exponents": spelled("{s:.2E},{d},{t},{x}"),
    "TGL's split": spelled("0,{s},{d},{t},{x},1,2", ",src,dst,time,x,int_roll,ext_roll\n"),
    "a note on some rows": spelled(before=HEADER[:-1] + ",note\n").replace("0.5", '0.5,5" disk'),
    "groups of points": spelled("{s};{d};{t:_};{comma}", "u;v;t;x\n").replace("_", "."),
    "the clock first": spelled("{s},{d},{utc:%T %d/%m/%Y},{x}"),
    "ctime": spelled("{s},{d},{utc:%a %b %d %T %Y},{x}"),
    "capitals": spelled('{s},{d},"{utc:%b %d, %Y %T}",{x}').upper(),
    "a comment with no space": spelled(end="\n#part 2\n"),
    "a note with a number": spelled('{s},{d},{t},{x},"hi\na, b, 3"', HEADER[:-1] + ",note\n"),
    "no last line end": spelled()[:-1],
    **{f"shuffled {i}": spelled(rows=random.Random(i).sample(ROWS, 5)) for i in range(3)},
}


@pytest.mark.filterwarnings("ignore:line .* is taken for")
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_graph(read, name):
    events = read(SPELLINGS[name])
    assert listed(events) == EXPECTED
    assert (events.names, events.first_destination) == (["1", "2", "3", "10"], None)


def test_gzip(read):
    assert listed(read(gzip.compress(spelled().encode()), "events.gz")) == EXPECTED


@pytest.mark.parametrize("time_type", [pa.int64(), pa.timestamp("s"), pa.timestamp("s", "+02:00")])
def test_parquet(tmp_path, time_type):
    sources, destinations, times, amounts = zip(*ROWS, strict=True)
    columns = {"to": list(map(str, destinations)), "from": sources, "tags": [["a"]] * 5}
    table = pa.table(columns | {"time": pa.array(times, time_type), "x": amounts})
    pyarrow.parquet.write_table(table, tmp_path / "events")
    assert listed(read_events(tmp_path / "events")) == EXPECTED
    pyarrow.parquet.write_table(table.set_column(4, "x", [[1.0, None, 1, 1, 1]]), tmp_path / "gap")
    with pytest.raises(ValueError, match="line 2: column 5 is not a finite"):
        read_events(tmp_path / "gap")


def test_parquets_other_types_get_the_checks_of_text(tmp_path):
    def read(**columns):
        table = pa.table({"from": [1e10, 2.0], "to": [2, 10**10], "time": [1, 2]} | columns)
        pyarrow.parquet.write_table(table, tmp_path / "events")
        return read_events(tmp_path / "events")

    assert read().names == ["2", "10000000000"]
    assert read(x=pa.array([" 1,5", "2"], pa.large_string())).features.tolist() == [[1.5], [2]]
    with pytest.raises(ValueError, match="line 2: an id is nan"):
        read(to=[1.0, float("nan")])
    with pytest.raises(ValueError, match="lost their seconds"):
        read(time=pa.array([1.7e9, 1.7e9 + 1], pa.float32()))


@pytest.mark.parametrize("name", ["%20x", "#123", "//host"])
@pytest.mark.parametrize("row", [0, 1])
def test_an_id_may_start_as_a_comment_does(read, name, row):
    rows = ["a,b,5\n", "b,c,6\n"]
    rows.insert(row, f"{name},c,7\n")
    assert listed(read("".join(rows)))[2][0] == name


@pytest.mark.parametrize(
    ("text", "line"), [("1,2,5\n# 1,2,6\n", 2), ("a,b,4\n1,2,5\n", 1), ("a\tb\t4\n#\tb\t5\n", 2)]
)
def test_a_full_row_is_never_left_out_silently(read, text, line):
    with pytest.warns(UserWarning, match=f"line {line} is taken for a comment or title"):
        assert len(read(text)) == 1


def test_a_times_name_says_whether_it_counts_seconds_or_days(read):
    rows = "a,b,45294.25\nb,c,45295.75\n"
    assert read("from,to,seconds\n" + rows).times.diff().item() == 1.5
    assert read("from,to,date\n" + rows).times.diff().item() == 1.5 * 86_400


def test_a_spreadsheets_spellings_of_an_id_are_one_node(read):
    assert read("1010;1010.0;1\n1,010E+03;1010;2\n").names == ["1010"]


def test_a_long_file_keeps_its_rows_and_their_lines(read):
    rows = ["from,to,time,note\n", *(f"a,b,{time},\n" for time in range(60_000))]
    rows[999] = 'a,b,998,"the first lines end\ninside this note"\n'
    rows[30_000] += "# a comment\n" + rows[0]
    assert read("".join(rows)).times.tolist() == list(range(60_000))
    rows[59_000] = "a,b,soon,\n"
    with pytest.raises(ValueError, match="line 59004: the time is 'soon'"):
        read("".join(rows))


def test_a_missing_library_is_named(read, monkeypatch):
    monkeypatch.delitem(sys.modules, "slimstep.temporal._reading.events", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="needs pyarrow, from slimstep's 'temporal' extra"):
        read("1,2,3\n")


def test_names_are_ids_and_stay_text(read):
    events = read('"Doe, J",#news,5\n#news,007,6\n7,Zoë,7\n')
    assert [row[:2] for row in listed(events)] == [
        ("Doe, J", "#news"),
        ("#news", "007"),
        ("7", "Zoë"),
    ]


def test_columns_can_be_given_by_name_or_position(read):
    text = spelled("{x},{d},{t},{s},9", "Betrag,wem,wann,wer,Filiale\n")
    with pytest.raises(ValueError, match="give --source and --destination"):
        read(text)
    assert listed(read(text, source="wer", destination=2, features=["Betrag"])) == EXPECTED
    with pytest.raises(ValueError, match="no column 'an'.*'Betrag'"):
        read(text, destination="an")


def test_the_jodie_layout_has_two_id_spaces(read):
    header = "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n"
    events = read(header + "0,0,0.0,0,0.5,1,2\n1,0,36.0,1,0.25,3,4\n1,1,77.0,0,0,5,6\n")
    assert (events.sources.tolist(), events.destinations.tolist()) == ([0, 1, 1], [2, 2, 3])
    assert events.features.tolist() == [[0.5, 1, 2], [0.25, 3, 4], [0, 5, 6]]
    assert events.first_destination == 2


@pytest.mark.parametrize("top", ["% bip unweighted", "userId movieId timestamp"])
def test_other_marks_of_two_id_spaces(read, top):
    assert read(f"{top}\n1 1 5\n").nodes == 2


def test_an_ambiguous_date_needs_its_order(read):
    text = "a,b,02/01/2024\nb,c,03/01/2024\n"
    with pytest.raises(ValueError, match="line 1: the date '02/01/2024'.*--date-order"):
        read(text)
    assert read(text, date_order="dmy").times.tolist() == [START, START + 86_400]
    assert read(text, date_order="mdy").times[0] == START + 30 * 86_400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# note\n1,2,3\n\n4,5\n6,7,8\n", "line 4: it has 2 cells"),
        ("1,2,3\n4,5,6\n4,5,6,7\n", "line 3: it has 4 cells"),
        ("1,2,3\n4,5,soon\n6,7,8\n", "line 2: the time is 'soon'"),
        ("1,2,soon\n4,5,6\n6,7,8\n", "line 1: the time is 'soon'"),
        ("1,2\n4,5,6\n6,7,8\n", "line 1: it has 2 cells"),
        ("a,b,soon\nc,d,6\ne,f,8\n", "line 1"),
        ("a b soon\nc d 6\ne f 8\n", "line 1"),
        ("from,to,time\na,b,\nc,d,6\nc,d,7\n", "line 2: the time is ''"),
        ("1,2,3\n,5,6\n", "line 2: an id is empty"),
        ("1,2,3\n4,5,nan\n", "line 2: the time is not a finite"),
        ('1,2,3\n4,"5,6\n7,8",9\n', "line 2: .*quote"),
        (HEADER + "1,2,3,4\n1,2,3,n/a\n1,2,3,4\n", "line 3: column 4 is 'n/a'"),
        ("from;to;time;x\n1;2;3;1,234\n", "line 2: the comma in '1,234'"),
        ("a,b,13/01/2024\na,b,01/14/2024\n", "line 2: .*not in the order dmy"),
        ("a,b,2024-01-01\na,b,2024-02-30\n", "line 2: cannot read the time"),
        ("a,b,2024-01-01\na,b,7\na,b,2024-01-02\n", "line 2: the time is a number"),
        ("a,b,2024-01-01 10:00 CST\n", "line 1: .*offset"),
        ("1,2,3,4\n", "give .*--time"),
        ("source,target,weight\n1,2,3\n", "give --time"),
        (
            '1\t2\t1700000000\thi\n1\t2\t1700000001\t"hello\n1\t2\t1700000002\thi\n',
            "line 2: a quote",
        ),
        ("to,time,amount\n1,2,3\n", "give --source"),
        (HEADER + "1,2,3,4 kg\n", "line 2: column 4 is '4 kg'"),
        ("a,b,45294.378\nb,c,45295.675\n", "line 1: .*seconds or a spreadsheet's days"),
        ("from;to;time;x\na;b;1;691\nb;c;2;2.369\n", "line 3: the point in '2.369'"),
        ("1.23457E+11,b,1\n", "line 1: the id 1.23457E.11 has lost digits"),
        ("1,2,3\n#1,2,4\n2,1,5\n", "line 2: '#1' may be an id or a row that was commented out"),
        (b"PAR1 and no more", "[Pp]arquet"),
        (HEADER + '"a\nb",c,1,2\nb,c,2,2\n', "line 2: .*quote"),
        ("%sym\n%12 4 4\n1 2 5\n2 3 6\n3 1 7\n", "line 2: '%12' may be an id"),
        ("a,b,1700000000,hi\na,b,1700000001\na,b,1700000002\n", "line 1: it has 4 cells"),
        ("", "no line has"),
        (HEADER, "no line has"),
        (b"caf\xe9,b,1\n", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ValueError, match=f"events.txt: .*{message}"):
        read(text)
