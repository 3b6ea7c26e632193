import markdown
from scene import play


def main():
    markdown.markdown("-" * 60 + " notes " + "-" * 20)


play(main)
