"""One outline, a list of (heading, paragraph), saved in each format that we read."""

import io
import textwrap
import zipfile


def markdown(outline):
    return "".join(f"# {heading}\n\n{text}\n\n" for heading, text in outline)


def underlined(outline):
    return "".join(
        f"{heading}\n{'=' * len(heading)}\n\n{textwrap.fill(text)}\n\n" for heading, text in outline
    )


def html(outline):
    return "<body>" + "".join(f"<h1>{heading}</h1><p>{text}</p>" for heading, text in outline) + "</body>"


def _zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def docx(outline):
    style = '<w:pPr><w:pStyle w:val="Heading1"/></w:pPr>'
    body = "".join(
        f"<w:p>{style}<w:r><w:t>{heading}</w:t></w:r></w:p><w:p><w:r><w:t>{text}</w:t></w:r></w:p>"
        for heading, text in outline
    )
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    return _zip({"word/document.xml": f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'})


def pptx(outline, notes=""):
    from pptx import Presentation

    deck, buffer = Presentation(), io.BytesIO()
    for heading, text in outline:
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = heading, text
        if notes:
            slide.notes_slide.notes_text_frame.text = notes
    deck.save(buffer)
    return buffer.getvalue()


def epub(outline):
    numbers = range(len(outline))
    items = "".join(f'<item id="c{n}" href="page%20{n}.xhtml"/>' for n in reversed(numbers))
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    return _zip(
        {
            "META-INF/container.xml": '<container><rootfile full-path="book/content.opf"/></container>',
            "book/content.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
            **{f"book/page {n}.xhtml": f"<head><title/></head>{html([outline[n]])}" for n in numbers},
        }
    )


def pdf(outline, header=""):
    """A page and a bookmark for each heading, with `header` and a page number on each page if given."""
    count = len(outline)
    kids = " ".join(f"{5 + 3 * n} 0 R" for n in range(count))
    objects = [
        "<</Type/Catalog/Pages 2 0 R/Outlines 4 0 R>>",
        f"<</Type/Pages/Count {count}/Kids[{kids}]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        f"<</Type/Outlines/First 7 0 R/Last {4 + 3 * count} 0 R>>",
    ]
    for n, (heading, text) in enumerate(outline):
        page = 5 + 3 * n
        lines = [header, heading, *textwrap.wrap(text), f"Page {n + 1} of {count}" if header else ""]
        stream = (
            "BT /F 11 Tf 14 TL 72 720 Td " + " ".join(f"({line}) Tj T*" for line in lines if line) + " ET"
        )
        following = f"/Next {page + 5} 0 R" if n + 1 < count else ""
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents {page + 1} 0 R"
            "/Resources<</Font<</F 3 0 R>>>>>>",
            f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream",
            f"<</Title({heading})/Parent 4 0 R/Dest[{page} 0 R/Fit]{following}>>",
        ]
    data, places = "%PDF-1.4\n", ""
    for number, content in enumerate(objects, 1):
        places += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{content}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{len(data)}\n%%EOF"
    return f"{data}xref\n0 {size}\n0000000000 65535 f \n{places}{trailer}".encode()


WRITERS = {"md": markdown, "txt": underlined, "rst": underlined, "html": html}
WRITERS |= {"docx": docx, "pptx": pptx, "epub": epub, "pdf": pdf}
