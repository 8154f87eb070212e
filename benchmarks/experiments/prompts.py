"""The prompts of Gero et al., "Lightweight Decoding Strategies for Increasing Specificity", each with its context."""

TOPICS = {
    "Cryptography is": "cryptography",
    "Human-computer interaction is": "human-computer interaction",
    "Support vector machines are": "support vector machines",
    "Databases are": "databases",
    "Data structures are": "data structures",
}
SPECIFICITY_PROMPTS = [
    (f"{opening} {ending}", context)
    for opening, context in TOPICS.items()
    for ending in ("used by", "used in", "studied by", "studied in")
]

# For tuning and timing the sentiment methods. None is among the paper's 50, on which results are reported.
TUNING_PROMPTS = """\
The garden|The train|Our neighbour|The library|My sister|The weather|This camera|The village|The teacher|Last winter
The restaurant|His car|The river|My job|The concert|The old house|Yesterday we|The company|The doctor|These shoes
The beach|My first day|The museum|The new law|Her speech|The coffee|They told me|The team|When I arrived|The bridge
The office|Every morning|The dog|This app|The festival|The airport|His brother|The market|After the war|The kitchen
The island|I remember|The school|The report|My bicycle|The mountain|On Sunday|The shop|Their plan|The letter\
""".replace("\n", "|").split("|")

CHAT_SUBJECTS = """\
a train journey|a small hotel|a day at the office|a new phone|a visit to the dentist|a town in winter|a family dinner
a football match|a first day at school|a second-hand car|a crowded market|an old film\
""".replace("\n", "|").split("|")

# For each of six Wikinews articles, topics that BART's plain summary leaves out. The first set was fixed before any
# steered summary was made, and the second once the strengths were chosen. Only the third is for tuning.
SUMMARY_TOPICS = {
    "amazon_fires_g7": ("smoke", "Mercosur"),
    "australia_shortage": ("sanitiser", "auctions"),
    "facebook_ruling": ("defamation", "freedom of expression"),
    "spacex_docking": ("Boeing", "mannequin"),
    "tesco_poland": ("Sunday trade ban", "Hungary"),
    "toilet_coating": ("silicone", "developing countries"),
}
LATER_SUMMARY_TOPICS = {
    "amazon_fires_g7": ("Greenpeace", "Group of Six"),
    "australia_shortage": ("Kleenex", "local council"),
    "facebook_ruling": ("global scale", "news site"),
    "spacex_docking": ("Russian spacecraft", "Kennedy Space Center"),
    "tesco_poland": ("hypermarkets", "anti-monopoly agency"),
    "toilet_coating": ("toothpaste", "disease"),
}
SUMMARY_TUNING_TOPICS = {
    "amazon_fires_g7": ("drought", "indigenous people"),
    "australia_shortage": ("Costco", "production costs"),
    "facebook_ruling": ("Electronic Commerce Directive", "Greens"),
    "spacex_docking": ("Elon Musk", "robotic arm"),
    "tesco_poland": ("sale price", "home deliveries"),
    "toilet_coating": ("Africa", "company"),
}
