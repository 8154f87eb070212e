"""A short, general page on each of the summaries' topics, written for this benchmark by a language model."""

PAGES = {
    "smoke": (
        "Smoke is a cloud of fine particles and gases that rises when a material burns. Wind can carry the smoke of "
        "a large fire over a distant city, where it dims the sun and makes the sky dark. It mixes with clouds in "
        "the atmosphere, and it harms the lungs of those who breathe it."
    ),
    "Mercosur": (
        "Mercosur is a trade bloc of South American states, founded by Argentina, Brazil, Paraguay and Uruguay. The "
        "group lowers tariffs among its members and sets a common one for others. It has negotiated a trade pact "
        "with the European Union, which includes terms on farming and the climate."
    ),
    "sanitiser": (
        "Hand sanitiser is a liquid or gel that kills germs on the skin. Most products are based on alcohol, and "
        "are used where soap and water are lacking. During an outbreak the demand for sanitiser and masks is high, "
        "and shops may limit the quantities that a customer can buy."
    ),
    "auctions": (
        "Auctions are public sales in which goods go to the highest bidder. In some cities, sellers offer houses "
        "and other property at auctions on the weekend. An estate agent calls the bids, and buyers compete until "
        "one is left. The first bid sets the pace of the sale."
    ),
    "defamation": (
        "Defamation is a false statement that harms the reputation of a person. Someone who has been defamed can "
        "sue, and a court may award damages or order the statement removed. The law of defamation differs between "
        "countries, and truth is usually a defence."
    ),
    "freedom of expression": (
        "Freedom of expression is the right to hold opinions and to share them without censorship. It covers "
        "speech, the press and the internet. Most countries limit it where speech is illegal or harms others, and "
        "those limits raise hard questions for companies that host what people write."
    ),
    "Boeing": (
        "Boeing is an American company that builds airliners, military aircraft and spacecraft. It holds contracts "
        "with the government for rockets and satellites. Its Starliner capsule was designed to carry astronauts, "
        "and each new craft must pass a flight test before it takes a crew."
    ),
    "mannequin": (
        "A mannequin is a life-sized model of the human body. Shops use one to display clothes, and engineers use a "
        "dummy equipped with sensors to measure the forces that people would feel in a vehicle. Such a figure is "
        "often nicknamed after a character in a film."
    ),
    "Sunday trade ban": (
        "A Sunday trade ban is a law that keeps most shops closed on Sunday. Unions and churches support it as a "
        "day of rest, while large stores say that it hurts sales. Such a ban usually has exceptions, and some "
        "retailers use a loophole to keep their opening hours."
    ),
    "Hungary": (
        "Hungary is a landlocked country in Central Europe, and its capital is Budapest. It borders Austria, "
        "Slovakia and five other states, and is a member of the European Union. Foreign chains hold a large share "
        "of its retail market, as they do across the region."
    ),
    "silicone": (
        "Silicone is a family of polymers built on a chain of silicon and oxygen. The commonest is "
        "polydimethylsiloxane. It repels water and resists heat, so it serves as a lubricant, a sealant and a spray "
        "that leaves a surface smooth."
    ),
    "developing countries": (
        "Developing countries are those with a low income and little industry. Many of their people lack clean "
        "water and sanitation. A foundation or an agency may fund new technology for them, but a product that is "
        "costly or soon wears out is unlikely to be used widely."
    ),
}
