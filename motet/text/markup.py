"""The second pass: it reads Markdown, SSML and emoji as a person would read them aloud.

Markdown parsers need a whole paragraph before they give its first word, so they cannot be used on
text that is still being written. This pass decides each mark within its sentence, and keeps
whatever is not certainly markup.
"""

import html
import re
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum, auto

import regex

from motet.text import tags
from motet.text.abbreviations import ends_in_abbreviation
from motet.text.reasoning import CLOSING_TAG
from motet.text.rewriter import END, LOOKAHEAD, Match, Rewriter, UndecidedError, as_pattern
from motet.text.spoken import GAP, PAUSE, UNSPACED

PARAGRAPH_PAUSE, RULE_PAUSE = 0.5, 1.0  # seconds, added to the model's own pause at a full stop

_LONGEST_ADDRESS = 2_000  # characters, for a link or a tag
_LONGEST_REASONING = 10_000  # characters, for a block that does not open the text
_MOST_LANDMARKS = 16  # so that a text of nothing but marks is not read 200 times over

_SPECIAL = re.compile("[\n*_~`\\[\\]<&|\\\\!#•⁃\u2139-\u2bff\U0001f000-\U0001faff]")
_EMOJI = regex.compile(
    r"(?V1)[[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}✓✗✘]--[©®™‼⁉↔〰]]"
)
_SIGNS = "♠♣♥♦♀♂"
"""These are emoji, except right after a letter or a digit, as in `A♠`."""
_CLOSERS = " \"')]”’»」』）"
_STOPS = frozenset(".!?…。！？．؟।۔።။")
_PUNCTUATION = _STOPS | frozenset(",;:，、；：،")
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_SPACED_WORD = regex.compile(rf"(?V1)[\w--[{UNSPACED}\p{{Thai}}]]")

# What can open a line.
_INDENT = re.compile(" +")
_FENCE = regex.compile(r"(`{3,}+|~{3,}+) *+[\w+#.-]*+(?: [^`=\n]*+=[^`\n\0]*+)? *+(?=[\n\0])")
_RULE = regex.compile(r"([-*_=─━═—])(?: *+\1){2,}+ *+(?=[\n\0])|([-*_=─━═—])(?: ?\2){60}")
_TABLE_RULE = regex.compile(r"(?=[-: ]*+\|)(?=[|: ]*+-)[-|: ]++(?=[\n\0])")
_TABLE_ROW = regex.compile(r"\|(?= |[^\n]*\| *[\n\0])")
_HEADING = regex.compile(r"#{1,6}(?= )")
_QUOTE = regex.compile(r">(?=[^\d=])")
_BULLET = regex.compile(r"[-*+](?=[ \n\0])|[•‣⁃◦▪●○■]")
_CHECKBOX = regex.compile(r"\[[ xX]\](?= )")
_ITEM_NUMBER = regex.compile(r"\d{1,3}\.?[.)](?= )")
_LINK_DEFINITION = regex.compile(
    r"""\[[^\[\]\n ^]++\]: +<?https?://[^\s\0]++(?: "[^"\n]*+")?[\n\0]"""
)

# What can stand within a line.
_RUN = regex.compile(r"(.)\1*+")
_HEADING_END = regex.compile(r"#++ *+(?=[\n\0])")
_ROW_END = regex.compile(r"[| ]++(?=[\n\0])")
_HEADER_ROW = regex.compile(r"[^\n.!?。！？]*+\n *+:?-++:? *+\|")
_ENTITY = regex.compile(
    r"&(?:amp|lt|gt|quot|apos|nbsp|[mn]dash|hellip|#\d{2,5}|#x[\da-fA-F]{2,4});"
)
_AUTOLINK = regex.compile(r"<(?:https?://|mailto:|[\w.+-]++@)[^\s<>]++>")
_BRACKETED_NAME = regex.compile(r"\[([a-z][a-z_ -]{0,30}+)\]")
_FOOTNOTE = regex.compile(r"\[\^\d{1,3}\]")
_LINK_TARGET = regex.compile(
    r"""\]\((?:[^\s()]|\([^\s()]*+\))++(?: "[^"\n]*+")?\)|\]\[[\w-]{1,30}\]"""
)
_WEB_LINK_TARGET = regex.compile(rf"(?=\]\(https?://)(?:{_LINK_TARGET.pattern})")
_ESCAPE = regex.compile(r"\\[_`#|~\[\]$]|\\\*(?=[^.])|(?<=\d)\\\.")
_LANDMARK = re.compile(r"\*+|_+|~+|[\[\].!?。！？\n\0]")


class _Line(Enum):
    PROSE = auto()
    HEADING = auto()
    ITEM = auto()
    ROW = auto()
    LABEL = auto()
    """It opens with a number or an emoji, or is all in bold. It is an item if it is not alone."""


class MarkupReader(Rewriter):
    """Each `PAUSE` in the output has its length, in seconds, in `pauses`."""

    def __init__(
        self,
        model_tags: re.Pattern[str] | None,
        silent_tags: frozenset[str],
        paragraph_pauses: bool,
    ) -> None:
        super().__init__()
        self.pauses: deque[float] = deque()
        self._model_tags = as_pattern(model_tags) if model_tags else None
        self._silent_tags = silent_tags
        self._paragraph_pauses = paragraph_pauses

        self._fence = ""
        """The marks that opened the present block of code."""
        self._in_table = False
        self._emphasis = dict.fromkeys("*_~", 0)
        """How many marks of each kind wait to be closed."""
        self._open_styles: set[str] = set()
        self._pause_due = 0.0
        """The pause for a blank line or a rule. It is made only if more speech follows."""
        self._spoke_since_pause = False
        self._previous_line = _Line.PROSE

        self._line = _Line.PROSE
        self._at_line_start = True
        self._line_is_blank = True
        self._opens_in_bold = False
        self._backticks = 0
        """How many of them opened the present span of code."""
        self._open_links = 0
        self._last = ""
        """The last character spoken on this line, apart from spaces and closing quotes."""

    def _passes_unchanged(self, text: str) -> bool:
        if (self._at_line_start and not text[:1].isalpha()) or self._pause_due:
            return False
        if _SPECIAL.search(text):
            return False
        self._note_speech(text)
        return True

    def _step(self) -> None:
        text, at = self._text, self._at
        if self._at_line_start and not text[at].isalpha() and self._read_line_start():
            return
        special = _SPECIAL.search(text, at, self._end)
        if special is None or special.start() > at:
            self._speak(special.start() if special else self._end)
        elif not self._read_special(text[at]):
            self._speak(at + 1)

    def _finish(self) -> None:
        is_alone = self._line is _Line.LABEL and self._previous_line is _Line.PROSE
        if self._line is not _Line.PROSE and not is_alone:
            self._punctuate(".", "。")
        if self._last in _STOPS:  # A client that sends sentence by sentence drops the line ends.
            self._start_line()

    # Output

    def _speak(self, end: int, text: str | None = None) -> None:
        """Speak the input up to `end`, or speak `text` in its place."""
        self._begin_speech()
        self._note_speech(self._text[self._at : end] if text is None else text)
        if text is None:
            self._copy(end)
        else:
            self._replace(end, text)

    def _note_speech(self, text: str) -> None:
        self._at_line_start = self._line_is_blank = False
        if last := text.rstrip(_CLOSERS)[-1:]:
            self._last, self._spoke_since_pause = last, True

    def _begin_speech(self) -> None:
        """Note that a word follows: the line has begun, and a pause that is due is made now."""
        if self._pause_due:
            if self._paragraph_pauses:
                self.pauses.append(self._pause_due)
            self._replace(self._at, PAUSE if self._paragraph_pauses else "\n")
            self._pause_due, self._spoke_since_pause = 0.0, False
        self._at_line_start = self._line_is_blank = False

    def _pause(self, end: int, seconds: float) -> None:
        """Make a pause that a tag asks for. It replaces the pause of blank lines around it."""
        if seconds:
            self.pauses.append(seconds)
        self._replace(end, PAUSE if seconds else GAP, is_tag=True)
        self._pause_due, self._spoke_since_pause = 0.0, False

    def _ask_for_pause(self, seconds: float) -> None:
        if self._spoke_since_pause:
            self._pause_due = max(self._pause_due, seconds)

    def _punctuate(self, mark: str, wide_mark: str) -> None:
        """End an item or a cell with a mark, unless the writer did."""
        if self._last and self._last not in _PUNCTUATION:
            self._last = wide_mark if _UNSPACED.match(self._last) else mark
            after_word = self._text[self._at - 1].isalnum()
            self._replace(self._at, self._last if after_word else GAP + self._last)

    # Lines

    def _read_line_start(self) -> bool:
        """Read one of the marks that can open a line. Return whether there was one."""
        char = self._text[self._at]
        if indent := _INDENT.match(self._text, self._at):
            self._replace(indent.end())
        elif char in "`~" and (fence := self._match(_FENCE)):
            if not self._fence or fence[1].startswith(self._fence):
                self._fence = "" if self._fence else fence[1]
            self._drop_line_mark(fence.end(), self._line)
        elif self._fence or char == "\n":
            return False
        elif rule := self._match(_RULE):
            self._ask_for_pause(RULE_PAUSE)
            self._replace(rule.end())
        elif char in "|-:" and (mark := self._match(_TABLE_RULE, limit=_LONGEST_ADDRESS)):
            self._in_table = True
            self._drop_line_mark(mark.end(), _Line.ROW)
        elif char == "|" and (self._in_table or self._match(_TABLE_ROW)):
            self._drop_line_mark(self._at + 1, _Line.ROW)
        elif self._line is _Line.ROW:
            return False  # In a cell, `#`, `-` and `>` are text.
        elif mark := self._match(_HEADING):
            self._drop_line_mark(mark.end(), _Line.HEADING)
        elif mark := self._match(_QUOTE):
            self._replace(mark.end())
        elif self._line is not _Line.ITEM and (mark := self._match(_BULLET)):
            self._drop_line_mark(mark.end(), _Line.ITEM)
        elif self._line is _Line.ITEM and (mark := self._match(_CHECKBOX)):
            self._replace(mark.end())
        elif number := self._match(_ITEM_NUMBER):
            self._set_line(_Line.LABEL if self._line is _Line.PROSE else self._line)
            self._speak(number.end())
        elif mark := self._match(_LINK_DEFINITION, limit=_LONGEST_ADDRESS):
            self._replace(mark.end() - 1)
        else:
            return False
        return True

    def _drop_line_mark(self, end: int, line: _Line) -> None:
        self._replace(end)
        self._line_is_blank = False
        self._set_line(line)

    def _set_line(self, line: _Line) -> None:
        items = (_Line.ITEM, _Line.LABEL)
        if line in items and self._previous_line in items and self._pause_due == PARAGRAPH_PAUSE:
            self._pause_due = 0.0  # Blank lines between a list's items are only layout.
        self._line = line

    def _end_line(self, end: int, is_tag: bool = False) -> None:
        if self._line is not _Line.PROSE:
            self._punctuate(".", "。")
        if self._line_is_blank:
            self._in_table = False
            self._emphasis = dict.fromkeys(self._emphasis, 0)
            if self._previous_line is not _Line.HEADING:  # A heading stays with what it heads.
                self._ask_for_pause(PARAGRAPH_PAUSE)
        if self._at_line_start:
            self._replace(end, GAP if is_tag else "", is_tag)
        elif is_tag:
            self._replace(end, "\n", is_tag)
        else:
            self._copy(end)
        self._start_line()
        self._line_is_blank = not is_tag  # The line end in `<br>\n` makes no blank line.

    def _start_line(self) -> None:
        if not self._at_line_start:
            self._previous_line = self._line
        self._line, self._last = _Line.PROSE, ""
        self._at_line_start = self._line_is_blank = True
        self._opens_in_bold = False
        self._backticks = self._open_links = 0

    # Marks within a line. Each method returns whether the character was markup.

    def _read_special(self, char: str) -> bool:
        if char == "\n":
            self._end_line(self._at + 1)
            return True
        if _EMOJI.match(char):
            return self._read_emoji(char)
        if char == "`" and not self._fence:
            return self._read_backticks()
        if self._fence or self._backticks:
            return False
        match char:
            case "*" | "_" | "~":
                return self._read_emphasis(char)
            case "[" | "!":
                return self._read_bracket_tag() or self._read_link_start()
            case "]":
                return self._read_link_end()
            case "<":
                return self._read_angle_bracket()
            case "|":
                return self._read_cell_end()
            case "&" | "\\":
                return self._read_escape()
            case "#" if self._line is _Line.HEADING and self._text[self._at - 1] == " ":
                return self._drop(self._match(_HEADING_END))
            case "•" | "⁃" if self._line is _Line.ITEM:  # a list whose line ends were lost
                self._end_line(self._at, is_tag=True)
                return True
        return False

    def _drop(self, match: "Match | None") -> bool:
        if match:
            self._replace(match.end())
        return match is not None

    def _read_emoji(self, char: str) -> bool:
        if char in _SIGNS and self._text[self._at - 1].isalnum():
            return False
        if self._at_line_start:
            self._line_is_blank = False
            self._set_line(_Line.LABEL if self._line is _Line.PROSE else self._line)
        self._replace(self._at + 1, "" if self._at_line_start else GAP)
        return True

    def _read_run(self) -> tuple[str, int, str]:
        """Measure a run of one mark. Return the character before it, its end, and the one after."""
        run = self._match(_RUN)
        assert run
        return self._text[self._at - 1], run.end(), self._peek(run.end())

    def _read_backticks(self) -> bool:
        before, end, after = self._read_run()
        if self._backticks == end - self._at:
            self._backticks = 0
        elif self._backticks or (_SPACED_WORD.match(before) and _SPACED_WORD.match(after)):
            self._speak(end)  # It is part of the code, or stands for an apostrophe.
            return True
        else:
            self._begin_speech()
            self._backticks = end - self._at
        self._replace(end)
        return True

    def _read_emphasis(self, mark: str) -> bool:
        before, end, after = self._read_run()
        marks = self._text[self._at : end]
        closes = _can_close(before, marks, after)
        if len(marks) > 3 or (mark == "~" and marks != "~~"):
            self._speak(end)
        elif closes and self._emphasis[mark]:
            self._emphasis[mark] = max(0, self._emphasis[mark] - len(marks))
            self._replace(end)
            if self._opens_in_bold and after == "\n" and self._line is _Line.PROSE:
                self._line = _Line.HEADING
            self._opens_in_bold = False
        elif self._opens_emphasis(before, marks, after):
            self._opens_in_bold |= self._at_line_start and len(marks) > 1
            self._emphasis[mark] += len(marks)
            self._begin_speech()
            self._replace(end)
        elif closes and marks == "**" and before in _PUNCTUATION and not after.isalnum():
            self._replace(end)  # It closes bold text whose start was not certain.
        else:
            self._speak(end)
        return True

    def _opens_emphasis(self, before: str, marks: str, after: str) -> bool:
        if after in " \n\0.,)" or _SPACED_WORD.match(before):
            return False
        if len(marks) == 1 and (before in "/\\.)]" or before.isalpha()):
            return False  # a path, or a product such as (a+b)*c or 长*宽
        is_bold = marks.startswith("**")
        if marks[0] == "*" and (after.isupper() or (is_bold and _UNSPACED.match(after))):
            return True  # Unlike `*args` or `*.py`, this has no other reading.
        found = ""
        for landmark in self._landmarks(self._at + len(marks)):
            found, previous = landmark[0], self._text[landmark.start() - 1]
            if found.startswith(marks[:2]) and _can_close(
                previous, found, self._peek(landmark.end())
            ):
                return True
        return is_bold and found not in ("\n", END)  # Bold text may go on for several sentences.

    def _landmarks(self, start: int) -> Iterator[re.Match[str]]:
        """Look ahead at the marks from `start` on. The end of the sentence is the last of them."""
        text, limit = self._text, start + LOOKAHEAD
        for count, landmark in enumerate(_LANDMARK.finditer(text, start, limit), 1):
            if landmark[0][0] in "*_~":
                self._peek(landmark.end())  # The run of marks may go on.
            yield landmark
            found, end = landmark[0], landmark.end()
            if count == _MOST_LANDMARKS:
                return
            if found in "\n\0" or (found in "。！？" and self._peek(end) not in "*_~]<"):
                return
            is_stop = found in ".!?" and self._peek(end) == " "
            if is_stop and not ends_in_abbreviation(text[start:end], end - start):
                return
        if self._end < limit:
            raise UndecidedError

    def _read_link_start(self) -> bool:
        """Start a link or an image. Only its label is spoken."""
        start = self._at
        is_index = _SPACED_WORD.match(self._text[start - 1]) or self._text[start - 1] == "]"
        if self._text[start] == "!":
            if is_index or self._peek(start + 1) != "[":
                return False
            start += 1
        depth = 0
        for landmark in self._landmarks(start):
            depth += {"[": 1, "]": -1}.get(landmark[0], 0)
            if depth > 2:  # A label holds at most an image.
                return False
            if depth == 0:
                target = self._match(_LINK_TARGET, landmark.start(), _LONGEST_ADDRESS)
                if target is None or (is_index and "://" not in target[0]):  # as in calls[0](x)
                    return False
                if self._model_tags and self._model_tags.fullmatch(target[0][1:]):  # [laugh][S2]
                    return False
                self._open_links += 1
                self._begin_speech()
                self._replace(start + 1)
                return True
        return False

    def _read_link_end(self) -> bool:
        """Drop a link's address, even if its label was too long to wait for."""
        pattern = _LINK_TARGET if self._open_links else _WEB_LINK_TARGET
        if not self._drop(self._match(pattern, limit=_LONGEST_ADDRESS)):
            return False
        self._open_links = max(0, self._open_links - 1)
        return True

    def _read_bracket_tag(self) -> bool:
        if pause := self._match(tags.BRACKET_PAUSE):
            self._pause(pause.end(), tags.pause_seconds(pause["time"]))
            return True
        if self._model_tags and (tag := self._match(self._model_tags)):
            self._begin_speech()
            self._copy(tag.end())
            return True
        name = self._match(_BRACKETED_NAME) if self._silent_tags else None
        if name and name[1] in self._silent_tags:
            self._drop_tag(name.end(), GAP)
            return True
        return self._drop(self._match(_FOOTNOTE))

    def _read_angle_bracket(self) -> bool:
        if self._model_tags and (tag := self._match(self._model_tags)):
            self._begin_speech()
            self._copy(tag.end())
        elif link := self._match(_AUTOLINK, limit=_LONGEST_ADDRESS):
            self._speak(link.end(), link[0][1:-1])
        elif declaration := self._match(tags.XML_DECLARATION):
            self._drop_tag(declaration.end())
        elif element := self._match(tags.ELEMENT, limit=_LONGEST_ADDRESS):
            return self._read_element(element)
        else:
            return False
        return True

    def _read_element(self, element: Match) -> bool:
        name, end, attributes = element["name"], element.end(), tags.attributes(element)
        opens = not (element["closing"] or element["empty"])
        if name.lower() in ("think", "thinking"):
            return self._read_reasoning(end) if opens else self._drop(element)
        if name == "break" and not element["closing"]:
            seconds = tags.pause_seconds(attributes.get("time", ""), attributes.get("strength", ""))
            self._pause(end, seconds)
        elif name in ("br", "p", "s") and self._line is not _Line.ROW:
            self._end_line(end, is_tag=True)
            if name == "p":
                self._ask_for_pause(PARAGRAPH_PAUSE)
        elif name == "br":
            self._punctuate(",", "，")
            self._drop_tag(end, GAP)
        elif opens and name == "sub" and "alias" in attributes:
            self._replace_content(element, lambda _: " ".join(attributes["alias"].split()))
        elif opens and tags.asks_for_spelling(element):
            self._replace_content(element, tags.spell_out)
        elif name in tags.SSML_ELEMENTS or name == "spell" or name in self._silent_tags:
            self._drop_tag(end, GAP if element["empty"] else "")
        elif name in tags.HTML_STYLES and opens and self._closing_tag(element):
            self._open_styles.add(name)
            self._drop_tag(end)
        elif element["closing"] and name in self._open_styles:
            self._open_styles.remove(name)
            self._drop_tag(end)
        else:
            return False
        return True

    def _drop_tag(self, end: int, gap: str = "") -> None:
        self._replace(end, "" if self._at_line_start else gap, is_tag=True)
        self._line_is_blank = False

    def _closing_tag(self, element: Match) -> int | None:
        """Find where the element's closing tag starts, if that is within `LOOKAHEAD`."""
        limit = element.end() + LOOKAHEAD
        if (start := self._text.find(f"</{element['name']}>", element.end(), limit)) >= 0:
            return start
        if self._end < limit and not self._flushing:
            raise UndecidedError
        return None

    def _replace_content(self, element: Match, spoken: Callable[[str], str]) -> None:
        """Replace an element's content. If it is not closed, the content is spoken as it is."""
        end = self._closing_tag(element)
        self._drop_tag(element.end())
        if end is not None:
            self._speak(end, spoken(self._text[self._at : end]))

    def _read_reasoning(self, start: int) -> bool:
        """Drop a block of reasoning that is closed. Within a sentence, only a short one is."""
        is_block = self._at_line_start or self._last in _STOPS
        limit = start + (_LONGEST_REASONING if is_block else LOOKAHEAD)
        if closing := CLOSING_TAG.search(self._text, start, limit):
            self._drop_tag(closing.end(), GAP)
        elif self._end < limit and not self._flushing:
            raise UndecidedError
        elif is_block:
            self._drop_tag(start, GAP)
        return bool(closing) or is_block

    def _read_cell_end(self) -> bool:
        if not (self._line is _Line.ROW or self._in_table or self._match(_HEADER_ROW)):
            return False
        row_end = self._match(_ROW_END)
        self._line = _Line.ROW
        if not self._drop(row_end):
            self._punctuate(",", "，")
            self._replace(self._at + 1, GAP)
        return True

    def _read_escape(self) -> bool:
        if entity := self._match(_ENTITY):
            char = html.unescape(entity[0])
            self._speak(entity.end(), char if char.isprintable() else " ")
        elif escape := self._match(_ESCAPE):
            self._speak(escape.end(), escape[0][1])
        return bool(entity or escape)


def _can_close(before: str, marks: str, after: str) -> bool:
    if before.isspace() or before in "(\\":
        return False
    is_loose = marks[0] != "_" and len(marks) > 1
    return is_loose or not _SPACED_WORD.match(after)  # not within snake_case or 2*3
